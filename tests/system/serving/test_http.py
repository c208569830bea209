"""The HTTP server of a real agent, with real clients."""

import gzip
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing

import numpy as np
import onnx
import psutil
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import host_tools
import sdk
from agent.state.store_writer import StoreWriter
from sdk.base.process import python_command
from sdk.limits import (
    MAX_HTTP_BODY_BYTES,
    MAX_HTTP_CALLS_PER_MODEL,
    MAX_HTTP_CONNECTIONS,
    MAX_HTTP_HEADER_BYTES,
    MAX_HTTP_JSON_BYTES,
    MIB,
    MIN_HTTP_BYTES_PER_SECOND,
)
from sdk.setup.device_config import render_config
from tests import pages
from tests.bundles import Keys, X, install, scaler
from tests.processes import Agent, Process, edge_agent, eventually, free_port, is_listening
from tests.serving import workers
from tests.system.rig import scaler_bundle
from tests.tools import ROOT, edge, program

INFER = "/v2/models/scaler/infer"
CALL = json.dumps(
    {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": X.tolist()}]}
)
TOKEN = "a-token-for-this-test"
SHORT_PAUSE = 1.5
SERVER = """
import pathlib, socket, sys
from agent.http.server import serve
from sdk.store.reader import Store
port, store, max_pause = sys.argv[1:]
listener = socket.create_server(("127.0.0.1", int(port)))
serve(listener, Store(pathlib.Path(store)), None, float(max_pause))
"""


def fetch(port, path, body=None, **headers):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=90)) as client:
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        client.request("GET" if body is None else "POST", path, body, headers)
        return answer_of(client.getresponse())


def answer_of(response):
    body = response.read()
    is_json = response.headers["content-type"] == "application/json"
    return response.status, json.loads(body) if is_json else body


def raw(port, data):
    client = socket.create_connection(("127.0.0.1", port), timeout=90)
    client.sendall(data)
    return client


def reply_on(client):
    response = http.client.HTTPResponse(client)
    response.begin()
    return answer_of(response)


def head(*lines):
    return "\r\n".join([f"POST {INFER} HTTP/1.1", "Host: localhost", *lines, "", ""]).encode()


def factor(port, **headers):
    status, answer = fetch(port, INFER, CALL, **headers)
    assert status == 200, answer
    return answer["outputs"][0]["data"][0]


def wait_until_serving(process, port):
    # The port is no sign: the agent listens on it for a moment, to learn that it is free.
    eventually(
        lambda: (
            f"served on http://127.0.0.1:{port}" in process.log
            or process.process.poll() is not None
        )
    )
    assert process.process.poll() is None, process.log


def serving_agent(folder, **settings):
    port, keys = free_port(), Keys()
    agent = Agent(keys.config(folder / "store", http=f"127.0.0.1:{port}", **settings), folder)
    edge_agent("load", keys.bundle(folder / "scaler.edge", 2), "--config", agent.config_path)
    return agent, port


def local_agent(folder, port):
    command = python_command("agent.cli", "run", "--http", f"127.0.0.1:{port}")
    return Process(command, folder / "agent.log")


def server_of(agent):
    [server] = workers(agent.process.pid, "agent.http.server")
    return server


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """An agent and its port. The server has little memory to spare."""
    agent, port = serving_agent(tmp_path_factory.mktemp("http"))
    with agent:
        wait_until_serving(agent, port)
        server = server_of(agent)
        server.rlimit(psutil.RLIMIT_DATA, (server.memory_info().data + 384 * MIB,) * 2)
        yield agent, port
    assert "Traceback" not in agent.log, agent.log


@pytest.fixture
def port(served):
    return served[1]


@pytest.fixture(scope="module")
def impatient(served, tmp_path_factory):
    """The port of a second server for that agent, whose clients may pause only briefly."""
    store, port = str(served[0].store.root), free_port()
    command = [sys.executable, "-c", SERVER, str(port), store, str(SHORT_PAUSE)]
    log = tmp_path_factory.mktemp("impatient") / "server.log"
    with Process(command, log, {"EDGE_STORE": store, "PYTHONPATH": str(ROOT)}) as server:
        eventually(lambda: is_listening(port) or server.process.poll() is not None)
        assert factor(port) == 2
        yield port
    assert "Traceback" not in server.log, server.log


def test_tritonclient(port):
    with triton.InferenceServerClient(f"127.0.0.1:{port}") as client:
        assert client.is_server_live()
        assert client.is_server_ready()
        assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
        metadata = client.get_model_metadata("scaler")
        assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 4]}]
        [version] = metadata["versions"]
        assert client.is_model_ready("scaler", version)
        assert not client.is_model_ready("scaler", "00000000")
        assert not client.is_model_ready("absent")

        x = np.random.default_rng(0).random((300, 4), np.float32)
        for binary_in in (True, False):
            tensor = triton.InferInput("x", x.shape, "FP32").set_data_from_numpy(x, binary_in)
            for binary_out, packing in (
                (True, None),
                (False, None),
                (True, "gzip"),
                (False, "deflate"),
            ):
                result = client.infer(
                    "scaler",
                    [tensor],
                    version,
                    [triton.InferRequestedOutput("y", binary_out)],
                    request_id="r-7",
                    request_compression_algorithm=packing,
                )
                assert np.array_equal(result.as_numpy("y"), 2 * x)
                assert ("data" in result.get_output("y")) != binary_out
                assert result.get_response()["id"] == "r-7"
                assert result.get_response()["model_version"] == version

        for odd in (np.zeros((0, 4), np.float32), np.float32([[np.nan, np.inf, -np.inf, 0]])):
            for binary in (True, False):
                tensor = triton.InferInput("x", odd.shape, "FP32").set_data_from_numpy(odd, binary)
                wanted = [triton.InferRequestedOutput("y", binary)]
                found = client.infer("scaler", [tensor], outputs=wanted).as_numpy("y")
                np.testing.assert_array_equal(found, odd, strict=True)

        wrong = triton.InferInput("x", [4], "FP32").set_data_from_numpy(x[0])
        with pytest.raises(InferenceServerException, match=r"400.*takes \(N, 4\)"):
            client.infer("scaler", [wrong])
        with pytest.raises(InferenceServerException, match=r"404.*Did you mean 'scaler'"):
            client.infer("scalar", [wrong])


def test_metrics_count_the_calls(port):
    def calls():
        status, text = fetch(port, "/metrics")
        assert status == 200, text
        found = re.search(rb'^edgeship_model_calls_total\{model="scaler",.*\} (\d+)$', text, re.M)
        return int(found[1]) if found else 0

    before = calls()
    for _ in range(3):
        factor(port)
    eventually(lambda: calls() >= before + 3)
    assert b'edgeship_http_responses_total{code="200"}' in fetch(port, "/metrics")[1]


def test_malformed_and_oversized_requests_are_refused(port, tmp_path):
    (tmp_path / "file.onnx").write_bytes(scaler(9))
    as_a_name = str(tmp_path / "file.onnx").replace("/", "%2F")
    packs_well = gzip.compress(bytes(MAX_HTTP_BODY_BYTES + 1), 1)
    for status, words, path, body, headers in [
        (400, "not an inference request", INFER, "{", {}),
        (400, "takes FP32, not FP64", INFER, CALL.replace("FP32", "FP64"), {}),
        (400, "no input 'z'", INFER, CALL.replace('"x"', '"z"'), {}),
        (400, "number of bytes", INFER, CALL, {"Inference-Header-Content-Length": "-1"}),
        (400, "has only", INFER, CALL, {"Inference-Header-Content-Length": "9999"}),
        (400, "not valid gzip", INFER, CALL, {"Content-Encoding": "gzip"}),
        (400, "cut short", INFER, gzip.compress(CALL.encode())[:-9], {"Content-Encoding": "gzip"}),
        (415, "gzip or deflate", INFER, CALL, {"Content-Encoding": "br"}),
        (413, "over 64 MiB", INFER, packs_well, {"Content-Encoding": "gzip"}),
        (413, "over 16 MiB", INFER, b" " * (MAX_HTTP_JSON_BYTES + 1), {}),
        (404, "/v2/models/NAME", f"/v2/models/{as_a_name}/infer", CALL, {}),
        (404, "No model 'file.onnx'", "/v2/models/file.onnx/infer", CALL, {}),
        (404, "No model '..'", "/v2/models/%2E%2E/infer", CALL, {}),
        (400, "16 KiB of headers", INFER, CALL, {"X": "x" * MAX_HTTP_HEADER_BYTES}),
        (404, "/v2/models/NAME", "/v2/models/scaler/", None, {}),
        (405, "Not Allowed", INFER, None, {}),
        (403, "Web pages", INFER, CALL, {"Origin": "http://page.invalid"}),
        (403, "Web pages", "/v2", None, {"Sec-Fetch-Site": "cross-site"}),
        (403, "as localhost", INFER, CALL, {"Host": "127.0.0.1.page.invalid"}),
    ]:
        found, answer = fetch(port, path, body, **headers)
        assert (found, words in answer["error"]) == (status, True), answer
    for status, data in [
        (413, head(f"Content-Length: {MAX_HTTP_BODY_BYTES + 1}")),
        (400, b"\x16\x03 this is no HTTP\r\n\r\n"),
        (400, head("X: " + "x" * 20_000)[:-4]),
        (400, head("Transfer-Encoding: chunked") + b"no chunk\r\n"),
    ]:
        with raw(port, data) as client:
            found, answer = reply_on(client)
            assert (found, list(answer)) == (status, ["error"])
    assert fetch(port, INFER, (bytes(MIB) for _ in range(65)))[0] == 413
    assert factor(port, X="x" * (MAX_HTTP_HEADER_BYTES - 200)) == 2
    assert fetch(port, "/v2/") == fetch(port, "/v2")


def test_a_refusal_reaches_a_client_that_sends_all_before_it_reads(port):
    body = bytes(MAX_HTTP_BODY_BYTES + 1)
    assert fetch(port, INFER, body, Connection="close")[0] == 413
    assert fetch(port, INFER, body, Connection="close", Origin="http://page.invalid")[0] == 403
    assert fetch(port, "/v2/nowhere", body, Connection="close")[0] == 404


def test_slow_clients_are_refused_and_disturb_no_one(impatient):
    def drip(client):
        with pytest.raises(OSError):
            while not stop.wait(0.3):
                client.sendall(b"x")

    stop = threading.Event()
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        stack.callback(stop.set)
        crowd = [stack.enter_context(raw(impatient, b"")) for _ in range(MAX_HTTP_CONNECTIONS)]
        starts = [
            b"POST /",
            head("Content-Length: 99") + b"{",
            head("X: ")[:-4],
            head("Content-Length: 9999"),
        ]
        slow = [stack.enter_context(raw(impatient, start)) for start in starts]
        reused = stack.enter_context(
            raw(impatient, head(f"Content-Length: {len(CALL)}") + CALL.encode())
        )
        dripping = [pool.submit(drip, client) for client in slow[2:]]
        assert reply_on(reused)[0] == 200
        reused.sendall(b"GET /v2 HT")
        assert factor(impatient) == 2
        assert reply_on(crowd[0])[0] in (503, 408)
        assert [reply_on(client)[0] for client in (*slow, reused, crowd[-1])] == [408] * 6
        for each in dripping:
            each.result(90)


@pytest.mark.full
def test_a_client_that_reads_slowly_but_keeps_the_rate_gets_it_all(impatient):
    bare = head(f"Content-Length: {32 * MIB}", "Inference-Header-Content-Length: 0")
    with raw(impatient, bare + bytes(32 * MIB)) as client:
        response = http.client.HTTPResponse(client)
        response.begin()
        for _ in range(12):  # For more than two pauses.
            response.read(8 * MIN_HTTP_BYTES_PER_SECOND)
            time.sleep(SHORT_PAUSE / 5)
        assert response.read()  # Which raises if it is cut short.


@pytest.mark.full
def test_a_client_that_does_not_read_is_dropped(impatient):
    bare = head(f"Content-Length: {32 * MIB}", "Inference-Header-Content-Length: 0")
    with raw(impatient, bare + bytes(32 * MIB)) as client:
        ends = (("127.0.0.1", impatient), client.getsockname())
        response = http.client.HTTPResponse(client)
        response.begin()
        assert response.status == 200
        assert factor(impatient) == 2
        eventually(
            lambda: (
                not any(
                    (each.laddr, each.raddr) == ends and each.status == psutil.CONN_ESTABLISHED
                    for each in psutil.net_connections("tcp4")
                )
            )
        )
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            response.read()


@pytest.mark.full
def test_bodies_under_way_share_a_bound_on_memory(port):
    nearly_whole = head(f"Content-Length: {MAX_HTTP_BODY_BYTES}") + bytes(MAX_HTTP_BODY_BYTES - 1)

    def crowded():
        with raw(port, nearly_whole) as first, raw(port, nearly_whole) as second:
            answers = [fetch(port, INFER, bytes(8 * MIB)), reply_on(first), reply_on(second)]
        return any(status == 503 and "128 MiB" in answer["error"] for status, answer in answers)

    eventually(crowded)  # On a slow machine, one may time out before the next is whole.
    assert factor(port) == 2


@pytest.mark.full
def test_a_stuck_model_has_a_bounded_queue_and_holds_up_no_other(tmp_path):
    agent, port = serving_agent(tmp_path)
    edge_agent("load", tmp_path / "scaler.edge", "--name", "other", "--config", agent.config_path)
    with agent, ThreadPoolExecutor(MAX_HTTP_CALLS_PER_MODEL + 1) as pool:
        wait_until_serving(agent, port)
        assert factor(port) == 2
        [worker] = workers(agent.process.pid)
        worker.suspend()
        try:
            calls = [
                pool.submit(fetch, port, INFER, CALL) for _ in range(MAX_HTTP_CALLS_PER_MODEL + 1)
            ]
            assert next(as_completed(calls)).result()[0] == 503
            assert fetch(port, "/v2/models/other/infer", CALL)[0] == 200
        finally:
            worker.resume()
        assert {call.result()[0] for call in calls} == {200, 503}


@pytest.mark.full
def test_a_rollback_frees_the_server_from_a_version_that_hangs(tmp_path):
    agent, port = serving_agent(tmp_path)
    bad = install(agent.store.root, 3)
    with agent, ThreadPoolExecutor(MAX_HTTP_CALLS_PER_MODEL + 1) as pool:
        wait_until_serving(agent, port)
        eventually(lambda: "is repaired" in agent.log)  # It has had its race.
        assert factor(port) == 3
        [worker] = workers(agent.process.pid)
        worker.suspend()
        try:
            calls = [
                pool.submit(fetch, port, INFER, CALL) for _ in range(MAX_HTTP_CALLS_PER_MODEL + 1)
            ]
            assert "calls wait" in next(as_completed(calls)).result()[1]["error"]
            StoreWriter(agent.store.root).roll_back("scaler", bad)
            stuck = [call.result()[1]["error"] for call in calls]
            assert sum("was withdrawn" in each for each in stuck) == MAX_HTTP_CALLS_PER_MODEL
            assert factor(port) == 2
        finally:
            worker.resume()


def test_a_token_and_a_server_that_dies(tmp_path):
    agent, port = serving_agent(tmp_path, http_token=TOKEN)
    right = {"Authorization": f"Bearer {TOKEN}", "Host": "cam-1.invalid"}
    with agent:
        wait_until_serving(agent, port)
        for wrong in ("", "Bearer", f"Basic {TOKEN}", f"Bearer {TOKEN[:-1]}", "Bearer é"):
            assert fetch(port, "/metrics", Authorization=wrong)[0] == 401
        assert factor(port, **right) == 2
        (agent.store.models / "damaged.json").write_text("{")
        assert fetch(port, "/v2/models/damaged", **right)[0] == 503
        server = server_of(agent)
        assert TOKEN not in f"{server.cmdline()} {server.environ()} {agent.log}"
        server.kill()
        eventually(lambda: agent.log.count("HTTP is served") == 2)
        assert factor(port, **right) == 2
        agent.kill()
        eventually(lambda: not is_listening(port))


def test_what_keeps_it_from_starting_is_said_at_once(tmp_path):
    config = tmp_path / "agent.toml"
    config.write_text(render_config(Keys().config(tmp_path / "store")))
    assert "edge deploy" in edge_agent("run", "--http", "127.0.0.1:8000", status=2).stderr
    with socket.create_server(("127.0.0.1", 0)) as other:
        taken = f"127.0.0.1:{other.getsockname()[1]}"
        for address, words in ((taken, "choose another"), ("8000", "not an HTTP address")):
            assert (
                words in edge_agent("run", "--config", config, "--http", address, status=2).stderr
            )
        (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['uvicorn'] = None")
        bare = {"PYTHONPATH": str(tmp_path)}
        refused = edge_agent("run", "--config", config, "--http", taken, status=1, env=bare)
        assert "pip install starlette uvicorn" in refused.stderr


def test_the_local_device_serves_through_a_redeployment(tmp_path):
    factors = {host_tools.deploy(scaler_bundle(tmp_path, 2)).version: 2}
    port, answers, stop = free_port(), [], threading.Event()

    def keep_calling():
        while not stop.wait(0.01):
            answers.append(fetch(port, INFER, CALL))

    with local_agent(tmp_path, port) as agent, ThreadPoolExecutor() as pool:
        wait_until_serving(agent, port)
        assert factor(port) == 2
        callers = [pool.submit(keep_calling) for _ in range(2)]
        try:
            factors[host_tools.deploy(scaler_bundle(tmp_path, 3)).version] = 3
            eventually(lambda: factor(port) == 3)
        finally:
            stop.set()
        assert [caller.result() for caller in callers] == [None, None]
        assert {status for status, _ in answers} == {200}
        for _, answer in answers:
            assert answer["outputs"][0]["data"][0] == factors[answer["model_version"]]
        # With no call to make it look, it still lets go of what is no longer deployed.
        server = server_of(agent)
        assert any("versions" in file.path for file in server.open_files())
        host_tools.remove("scaler")
        eventually(lambda: not any("versions" in file.path for file in server.open_files()))
        assert fetch(port, INFER, CALL)[0] == 404
    assert not is_listening(port)


@pytest.mark.full
def test_every_datatype_both_ways(tmp_path):
    arrays = {"bool": np.array([True, False]), "str": np.array(["", "é\0模型"], object)}
    for dtype in map(np.dtype, "bhiqBHIQefd"):
        limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
        arrays[dtype.name] = np.array([limits.min, limits.max], dtype)
    arrays.update(flag=np.array(True), scalar=np.array(1.5, np.float32))

    def values(prefix):
        kind_of = onnx.helper.np_dtype_to_tensor_dtype
        return [
            onnx.helper.make_tensor_value_info(prefix + name, kind_of(array.dtype), array.shape)
            for name, array in arrays.items()
        ]

    nodes = [onnx.helper.make_node("Identity", [name], [f"same_{name}"]) for name in arrays]
    graph = onnx.helper.make_graph(nodes, "echo", values(""), values("same_"))
    opsets = [onnx.helper.make_opsetid("", 17)]
    onnx.save(
        onnx.helper.make_model(graph, ir_version=8, opset_imports=opsets), tmp_path / "echo.onnx"
    )
    assert host_tools.deploy(tmp_path / "echo.onnx", variants=["onnx-fp32"]).succeeded
    port = free_port()
    with (
        local_agent(tmp_path, port) as agent,
        triton.InferenceServerClient(f"127.0.0.1:{port}") as client,
    ):
        wait_until_serving(agent, port)
        for binary in (True, False):
            inputs = [
                triton.InferInput(
                    name, array.shape, np_to_triton_dtype(array.dtype)
                ).set_data_from_numpy(array, binary)
                for name, array in arrays.items()
            ]
            outputs = [triton.InferRequestedOutput(f"same_{name}", binary) for name in arrays]
            result = client.infer("echo", inputs, outputs=outputs[::-1])
            for name, array in arrays.items():
                found = result.as_numpy(f"same_{name}")
                assert found.dtype == array.dtype
                wanted = (
                    [text.encode() for text in array]
                    if name == "str" and binary
                    else array.tolist()
                )
                assert found.tolist() == wanted
        only = client.infer("echo", inputs, outputs=outputs[:1]).get_response()["outputs"]
        assert [output["name"] for output in only] == ["same_bool"]


def test_the_manuals_example(tmp_path):
    program("curl")
    manual, port = (ROOT / "docs/how-to/serve-over-http.md").read_text("utf-8"), free_port()
    blocks = pages.blocks(manual.replace(":8000", f":{port}"), "sh")
    *setup, pictures, calls = (block.code for block in blocks if block.runs)
    saving = next(
        block.code for block in pages.blocks(manual, "python") if "boot.png" in block.code
    )
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    subprocess.run([sys.executable, "-c", saving], cwd=tmp_path, check=True, timeout=90)
    deploy, run = (line.split()[1:] for line in setup)
    edge(*deploy, "--variant", "onnx-fp32", cwd=ROOT)  # A whole race would only take longer.
    with Process(python_command("agent.cli", *run), tmp_path / "agent.log") as agent:
        wait_until_serving(agent, port)
        direct = {"PATH": os.environ["PATH"]}  # With no proxy.
        printed, classified = (
            subprocess.check_output(
                ["sh", "-ec", each], text=True, env=direct, cwd=tmp_path, timeout=90
            )
            for each in (calls, pictures)
        )
        expected = sdk.load("fashion", shared=False).infer(np.zeros((1, 1, 28, 28), np.float32))
    _, end = json.JSONDecoder().raw_decode(classified)
    assert json.loads(classified[end:])["results"][0]["class_id"] == 9
    metadata, end = json.JSONDecoder().raw_decode(printed)
    assert metadata["inputs"][0]["shape"] == [-1, 1, 28, 28]
    np.testing.assert_allclose(
        json.loads(printed[end:])["outputs"][0]["data"], expected[0], rtol=1e-5
    )
