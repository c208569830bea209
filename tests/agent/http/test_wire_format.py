"""The Open Inference Protocol's bodies, the address and the metrics, with no server."""

import json

import numpy as np
import pytest

from agent.http.address import checked_address
from agent.http.inference import Call, read_request, write_response
from agent.http.metrics import render_metrics
from sdk.errors import InputError
from sdk.figures import Figures
from sdk.hardware.sensors import Sensors
from sdk.interface import TensorSpec

Y = [TensorSpec("y", "float32", ("N",))]


def read(datatype="FP32", shape=(2,), binary=None, request=None, **fields):
    if binary is not None:
        fields.setdefault("parameters", {"binary_data_size": len(binary)})
    tensor = {"name": "x", "datatype": datatype, "shape": shape, **fields}
    header = json.dumps({"inputs": [tensor], **(request or {})}).encode()
    return read_request(header + (binary or b""), None if binary is None else len(header), [], Y)


def test_data_may_be_flat_or_nested():
    flat, nested = (read(shape=(2, 2), data=data) for data in ([1, 2, 3, 4], [[1, 2], [3, 4]]))
    assert flat.feeds["x"].tolist() == nested.feeds["x"].tolist() == [[1, 2], [3, 4]]
    assert read(shape=(), data=[5]).feeds["x"].shape == ()
    assert read(shape=(0, 3), data=[]).feeds["x"].shape == (0, 3)


def test_nan_and_infinity_survive_strict_json():
    values = np.array([np.nan, np.inf, -np.inf, 0.1], np.float32)
    answer = write_response(Call(None, {}, {"y": False}), {"y": values}, "m", "v")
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
        ({"data": 7}, "is not FP32"),
        ({"data": [1, 1e39]}, "beyond the range"),
        ({"data": [1, 256], "datatype": "UINT8"}, "beyond the range"),
        ({"data": [1, -1], "datatype": "UINT64"}, "beyond the range"),
        ({"data": [1, 1.5], "datatype": "INT32"}, "is not INT32"),
        ({"data": [1, 0], "datatype": "BOOL"}, "is not BOOL"),
        ({"data": [[1, 2, 3], [4]], "shape": (2, 2)}, "not nested as its shape"),
        ({"data": [1, 2], "datatype": "fp32"}, "no datatype"),
        ({"data": [1, 2], "shape": (-1, -2)}, "none negative"),
        ({"data": [1], "shape": (1,) * 33}, "up to 32"),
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
    with pytest.raises(InputError, match="no inference request"):
        read_request(body, None, [], Y)


def test_addresses():
    assert str(checked_address("localhost:80", None)) == "127.0.0.1:80"
    assert str(checked_address("[::1]:80", None)) == "[::1]:80"
    assert checked_address("0.0.0.0:80", "t" * 16).port == 80
    for text in ("8000", ":8000", "::1:80", "127.0.0.1:0", "127.0.0.1:65536", "pi.invalid:80"):
        with pytest.raises(InputError, match="no address"):
            checked_address(text, None)
    for text in ("0.0.0.0:80", "[::]:80", "192.0.2.1:80"):
        with pytest.raises(InputError, match="needs a token"):
            checked_address(text, None)
    for token in ("", "short", "with a space in it, too"):
        with pytest.raises(InputError, match="16 to 256"):
            checked_address("127.0.0.1:80", token)


def test_metrics_escape_labels_and_leave_out_what_is_unknown():
    figures = {'a"\\\nb': Figures(version="v", health="healthy", calls=3, p50_ms=1.5)}
    lines = render_metrics(figures, Sensors(throttled=True), {200: 2}).splitlines()
    labels = r'model="a\"\\\nb",version="v"'
    assert f"edgeship_model_calls_total{{{labels}}} 3" in lines
    assert f'edgeship_model_latency_seconds{{{labels},quantile="0.5"}} 0.0015' in lines
    assert {"edgeship_throttled 1", 'edgeship_http_responses_total{code="200"} 2'} <= set(lines)
    assert not [line for line in lines if "temperature" in line or "0.99" in line]
