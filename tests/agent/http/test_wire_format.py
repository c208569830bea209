"""The Open Inference Protocol's bodies, the address and the metrics, with no server."""

import json
import re
import tracemalloc

import numpy as np
import pytest

from agent.http.address import checked_address
from agent.http.metrics import render_metrics
from agent.http.wire.inference import InferenceRequest, read_request, write_response
from sdk.errors import InputError
from sdk.hardware.sensors import Sensors
from sdk.interface import TensorSpec
from sdk.limits import MAX_HTTP_AXES, MAX_HTTP_OBJECTS, MIB
from sdk.metrics import Figures

Y = [TensorSpec("y", "float32", ("N",))]


def read(datatype="FP32", shape=(2,), binary=None, request=None, **fields):
    if binary is not None:
        fields.setdefault("parameters", {"binary_data_size": len(binary)})
    tensor = {"name": "x", "datatype": datatype, "shape": shape, **fields}
    header = json.dumps({"inputs": [tensor], **(request or {})}).encode()
    dtype = "str" if datatype == "BYTES" else datatype.lower().replace("fp", "float")
    length = None if binary is None else len(header)
    return read_request(header + (binary or b""), length, [TensorSpec("x", dtype, None)], Y)


@pytest.mark.parametrize("shape", [(), (1,), (2, 3), (2, 1, 2), (0, 3), (2, 0), (3, 30_000)])
@pytest.mark.parametrize(
    ("datatype", "dtype"), [("BOOL", bool), ("INT64", np.int64), ("FP32", "f4"), ("BYTES", str)]
)
def test_data_may_be_flat_or_nested_and_comes_back_flat(datatype, dtype, shape):
    array = np.random.default_rng(0).integers(0, 3, shape).astype(dtype)
    for data in (array.tolist(), array.ravel().tolist()):
        found = read(datatype, shape, data=data).feeds["x"]
        assert (found.shape, found.tolist()) == (shape, array.tolist())
    answer = write_response(InferenceRequest(None, {}, {"y": False}), {"y": found}, "m", "v")
    output = {"name": "y", "datatype": datatype, "shape": list(shape), "data": data}
    assert json.loads(answer.body)["outputs"] == [output]


def test_nan_and_infinity_are_taken_bare_too_and_never_change_a_text():
    values = [np.nan, np.inf, -np.inf]
    np.testing.assert_array_equal(read(shape=(3,), data=values).feeds["x"], values)
    assert read("BYTES", data=["NaN", "[a, b"]).feeds["x"].tolist() == ["NaN", "[a, b"]
    with pytest.raises(InputError, match="not an inference request"):
        read(shape=(3,), data=values, request={"id": "a NaN"})


def test_null_stands_for_what_is_left_out():
    call = read(binary=bytes(8), data=None, request={"parameters": {"binary_data_output": None}})
    assert (call.feeds["x"].tolist(), call.binary) == ([0, 0], {"y": False})


@pytest.mark.parametrize(("value", "shape"), [("0", []), ("[[[0]]]", [1, 1, 1])])
def test_json_takes_a_small_multiple_of_its_size(value, shape):
    count, specs = MIB // len(value), [TensorSpec("x", "uint8", None)]
    about = f'"name": "x", "datatype": "UINT8", "shape": {[count, *shape]}'
    data, unknown = ",".join([value] * count), ",".join(["{}"] * 100_000)
    body = f'{{"inputs": [{{{about}, "data": [{data}]}}], "parameters": {{"a": [{unknown}]}}}}'
    tracemalloc.start()
    try:
        assert read_request(body.encode(), None, specs, Y).feeds["x"].size == count
        assert tracemalloc.get_traced_memory()[1] < 10 * len(body)
    finally:
        tracemalloc.stop()


def test_an_output_too_long_for_json_names_the_limit():
    outputs = {"y": np.zeros(MAX_HTTP_OBJECTS + 1, np.uint8)}
    with pytest.raises(InputError, match=r"up to 4,000,000\. Ask for it as binary"):
        write_response(InferenceRequest(None, {}, {"y": False}), outputs, "m", "v")


def test_nan_and_infinity_survive_strict_json():
    values = np.array([np.nan, np.inf, -np.inf, 0.1], np.float32)
    answer = write_response(InferenceRequest(None, {}, {"y": False}), {"y": values}, "m", "v")
    [output] = json.loads(answer.body, parse_constant=pytest.fail)["outputs"]
    np.testing.assert_array_equal(read(shape=(4,), data=output["data"]).feeds["x"], values)


def test_an_output_overrides_the_requests_choice_of_binary():
    wish = {"parameters": {"binary_data_output": True}}
    assert read(data=[1, 2], request=wish).binary == {"y": True}
    wish["outputs"] = [{"name": "y", "parameters": {"binary_data": False}}]
    assert read(data=[1, 2], request=wish).binary == {"y": False}


def test_a_bare_body_is_the_only_input():
    specs, body = [TensorSpec("x", "int16", ("N", 2))], np.arange(6, dtype="<i2").tobytes()
    assert read_request(body, 0, specs, Y).feeds["x"].tolist() == [[0, 1], [2, 3], [4, 5]]
    for wrong_body, wrong_specs in ((body[:-1], specs), (body, specs * 2)):
        with pytest.raises(InputError):
            read_request(wrong_body, 0, wrong_specs, Y)


@pytest.mark.parametrize(
    ("tensor", "words"),
    [
        ({"data": [1]}, "takes 2 values, not 1"),
        ({"data": [1, None]}, "is not FP32"),
        ({"data": [1, True]}, "is not FP32"),
        ({"data": [1, "2"]}, "is not FP32"),
        ({"data": 7, "shape": (1,)}, "neither a flat list"),
        ({"data": [1, 2], "name": "z"}, "no input 'z'"),
        ({"data": [1, 1e39]}, "beyond the range"),
        ({"data": [1, 256], "datatype": "UINT8"}, "beyond the range"),
        ({"data": [1, -1], "datatype": "UINT64"}, "beyond the range"),
        ({"data": [1, 1.5], "datatype": "INT32"}, "is not INT32"),
        ({"data": [1, 0], "datatype": "BOOL"}, "is not BOOL"),
        ({"data": [[1, 2, 3], [4]], "shape": (2, 2)}, "nor nested as its shape"),
        ({"data": [["a"], "b"], "datatype": "BYTES"}, "not BYTES|nor nested"),
        ({"data": ["a", 2], "datatype": "BYTES"}, "not BYTES"),
        ({"data": ["," * MAX_HTTP_OBJECTS], "datatype": "BYTES"}, "over 4,000,000"),
        ({"binary": b"", "datatype": "BYTES", "shape": (MAX_HTTP_OBJECTS + 1,)}, "over 4,000,000"),
        ({"data": [1, 2], "datatype": "fp32"}, "takes FP32, not fp32"),
        ({"data": [1, 2], "datatype": "COMPLEX64"}, "no datatype"),
        ({"data": [1, 2], "shape": (-1, -2)}, "none negative"),
        ({"data": [1], "shape": (1,) * (MAX_HTTP_AXES + 1)}, "up to 32"),
        ({"data": [], "shape": (0, 2**62, 2**62)}, "too large"),
        ({"data": [1], "shape": (2**40, 2**40)}, "values, not 1"),
        ({}, "either"),
        ({"data": [1, 2], "binary": bytes(8)}, "either"),
        ({"binary": bytes(7)}, "takes 8 bytes, not 7"),
        ({"binary": bytes(9), "parameters": {"binary_data_size": 8}}, "belong to no input"),
        ({"binary": bytes(4), "parameters": {"binary_data_size": 8}}, "4 bytes are left"),
        ({"binary": bytes(8), "parameters": {"binary_data_size": "8"}}, "binary_data_size"),
        ({"binary": b"\0\2", "datatype": "BOOL"}, "0 or 1"),
        ({"binary": b"\x09\0\0\0a", "datatype": "BYTES", "shape": (1,)}, "not 1 strings"),
        ({"binary": b"\1\0\0\0\xff", "datatype": "BYTES", "shape": (1,)}, "not UTF-8"),
        ({"parameters": {"shared_memory_region": "r"}}, "shared_memory_region"),
        ({"data": [1, 2], "request": {"outputs": [{"name": "z"}]}}, "no output 'z'"),
        ({"data": [1, 2], "request": {"outputs": [{"name": "y"}] * 2}}, "twice"),
        ({"data": [1, 2], "request": {"id": 7}}, r"\$\.id"),
    ],
)
def test_a_wrong_request_is_told_why(tensor, words):
    with pytest.raises(InputError, match=words):
        read(**tensor)


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b'{"id": "\xff", "inputs": []}', b'{"a":' + b"[" * 10**5],
    ids=["empty", "cut", "list", "not-utf8", "deep"],
)
def test_a_body_that_is_no_request(body):
    with pytest.raises(InputError, match="not an inference request"):
        read_request(body, None, [], Y)


def test_addresses():
    assert str(checked_address("localhost:80", None)) == "127.0.0.1:80"
    assert str(checked_address("[::1]:80", None)) == "[::1]:80"
    assert checked_address("0.0.0.0:80", "t" * 16).port == 80
    for text in ("8000", ":8000", "::1:80", "127.0.0.1:0", "127.0.0.1:65536", "pi.invalid:80"):
        with pytest.raises(InputError, match="not an HTTP address"):
            checked_address(text, None)
    for text in ("0.0.0.0:80", "[::]:80", "192.0.2.1:80"):
        with pytest.raises(InputError, match="needs a token"):
            checked_address(text, None)
    for token in ("", "short", "with a space in it, too"):
        with pytest.raises(InputError, match="16 to 256"):
            checked_address("127.0.0.1:80", token)


def test_metrics_escape_labels_and_leave_out_what_is_unknown():
    found = Figures(version="f" * 64, health="healthy", calls=3, errors=1, p50_ms=1.5)
    lines = render_metrics({'a"\\\nb': found}, Sensors(throttled=True), {200: 2}).splitlines()
    labels = r'model="a\"\\\nb",version="ffffffff"'
    assert {
        f"edgeship_model_calls_total{{{labels}}} 3",
        f'edgeship_model_latency_seconds{{{labels},quantile="0.5"}} 0.0015',
        f"edgeship_model_latency_seconds_count{{{labels}}} 2",
        f'edgeship_model_health{{{labels},health="healthy"}} 1',
        f'edgeship_model_health{{{labels},health="failing"}} 0',
        "edgeship_throttled 1",
        'edgeship_http_responses_total{code="200"} 2',
    } <= set(lines)
    assert not [line for line in lines if "temperature" in line or "0.99" in line]


def test_the_metrics_keep_their_names_and_types():
    figures = {"m": Figures(version="f" * 64, health="healthy")}
    text = render_metrics(figures, Sensors(50.0, False, 4.0), {200: 2})
    counters = ("calls", "refused", "errors", "crashes", "checked", "nans")
    counters += ("unchecked_calls", "unguarded_calls")
    assert dict(re.findall(r"^# TYPE edgeship_(\w+) (\w+)$", text, re.M)) == {
        **{f"model_{name}_total": "counter" for name in counters},
        "model_latency_seconds": "summary",
        "model_health": "gauge",
        "temperature_celsius": "gauge",
        "throttled": "gauge",
        "power_watts": "gauge",
        "http_responses_total": "counter",
    }
