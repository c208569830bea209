"""Malformed, oversized and slow requests on the socket."""

import array
import fcntl
import os
import socket
from contextlib import ExitStack

import msgspec
import numpy as np
import psutil
import pytest
from msgspec.structs import replace

import sdk
from sdk.errors import BusyError, InputError
from sdk.ipc.channel import connect, receive, send
from sdk.ipc.client import read_metrics
from sdk.ipc.memory import Exchange, anonymous_file
from sdk.ipc.messages import Attach, Call, FromApp, Open, Opened, Placed, Subject, ToApp
from sdk.limits import MAX_CONNECTIONS, MAX_SHARED_TENSOR_BYTES, MAX_SOCKET_MESSAGE_BYTES, MIB
from tests.bundles import X, install
from tests.processes import eventually
from tests.serving import attempt, workers


def dial(store):
    connection = connect(store)
    connection.settimeout(60)
    return connection


def reply(connection):
    message, descriptor = receive(connection, msgspec.json.Decoder(ToApp))
    if descriptor is not None:
        os.close(descriptor)
    return message


def opening(store):
    subject = Subject("scaler", store.pointer("scaler").active.version)
    return Open(subject, "onnx-fp32", "onnxruntime", "cpu", 2)


def opened(store):
    connection = dial(store)
    send(connection, opening(store))
    assert isinstance(reply(connection), Opened)
    return connection


def memory_of(size, sealed=True):
    descriptor = anonymous_file()
    os.ftruncate(descriptor, size)
    fcntl.fcntl(descriptor, 1033, 2 * sealed)
    return descriptor


@pytest.fixture
def bystander(open_desk):
    """An app whose worker must come through the test, with no descriptor more than it had."""
    open_desk()
    model = sdk.load("scaler", shared=True)
    model.infer(X)
    [worker] = workers(os.getpid())
    descriptors = worker.num_fds()
    yield model
    assert model.infer(X)[0, 0] == 2
    assert workers(os.getpid()) == [worker]
    eventually(lambda: worker.num_fds() <= descriptors, timeout=30)


def test_bad_greetings_are_refused(store, bystander):
    good, encode = opening(store), msgspec.json.encode
    tally = {"type": "Tally", "subject": good.subject}
    for *before, packet, why in [
        (b"\xff\x00 not json", "malformed"),
        (b"[" * 60_000, "malformed"),
        (b" " * (MAX_SOCKET_MESSAGE_BYTES + 1), "is over 64 KiB"),
        (encode(Call(())), "out of place"),
        (encode(tally), "out of place"),
        (encode(replace(good, format=2)), "Upgrade the agent"),
        (encode(good).replace(b"scaler", b"../x"), "not a model name"),
        (encode(replace(good, subject=Subject("scaler", "0" * 64))), "damaged or missing"),
        (encode(replace(good, variant="onnx-int8")), "onnx-int8"),
        (encode(replace(good, runtime="other")), "cannot run other"),
        (encode(Attach()), encode({**tally, "errors": -1}), "out of range"),
        (encode(Attach()), encode({**tally, "latencies": {10**6: 1}}), "out of range"),
    ]:
        with dial(store) as connection:
            for each in (*before, packet):
                connection.send(each)
            assert why in reply(connection).text


def test_bad_calls_are_refused(store, bystander, tmp_path):
    x = Placed("x", "f4", (1, 4), 0, 16)
    (tmp_path / "file").write_bytes(bytes(64))
    with opened(store) as connection:
        for placed, descriptor, why in [
            (x, None, "outside the shared memory"),
            (x, memory_of(64, sealed=False), "not sealed"),
            (x, os.open(tmp_path / "file", os.O_RDONLY), "cannot be read"),
            (x, memory_of(MAX_SHARED_TENSOR_BYTES + 1), "is over 512 MiB"),
            (replace(x, offset=64), memory_of(64), "outside the shared memory"),
            (replace(x, shape=(2**62, 4)), None, "do not match"),
            (replace(x, shape=(-1, -4)), None, "negative"),
            (replace(x, dtype="O", shape=(2,)), None, "do not match"),
            (replace(x, dtype="nonsense"), None, "cannot be read"),
            (replace(x, dtype="str"), None, "cannot be read"),
            (replace(x, dtype="i4"), None, "takes float32"),
            (replace(x, name="z"), None, "has no input 'z'"),
        ]:
            send(connection, Call((placed,)), descriptor)
            if descriptor is not None:
                os.close(descriptor)
            error = reply(connection).error()
            assert isinstance(error, InputError) and why in str(error)
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [1] * 20))
        connection.sendmsg([msgspec.json.encode(Call((x,)))], [rights])
        assert "more descriptors" in reply(connection).text


def test_silent_callers_are_dismissed_and_keep_no_one_out(store, bystander):
    silent = []
    for _ in range(MAX_CONNECTIONS + 20):
        silent.append(eventually(lambda: _dial_unless_crowded(store)))
    assert silent[0].recv(1, socket.MSG_PEEK)  # It is dismissed, so the backlog has room again.
    assert sdk.load("scaler", shared=True).infer(X)[0, 0] == 2
    for connection in silent:
        with connection:
            assert "No request came within" in reply(connection).text


def test_a_worker_takes_only_so_many_callers(store, bystander):
    with ExitStack() as crowd:
        for _ in range(MAX_CONNECTIONS - 1):
            crowd.enter_context(opened(store))
        with dial(store) as connection:
            send(connection, opening(store))
            error = reply(connection).error()
    assert isinstance(error, BusyError) and "128 callers" in str(error)


def test_only_so_many_workers_are_started(store, bystander, monkeypatch):
    monkeypatch.setattr("agent.serving.pool.MAX_WORKERS", 1)
    monkeypatch.setattr("agent.serving.pool._WAIT_SECONDS", 0)
    install(store.root, 3, name="other")
    with pytest.raises(BusyError, match="runs 1 workers already"):
        sdk.load("other", shared=True)


def test_only_so_many_apps_send_figures(store, open_desk):
    open_desk()
    with ExitStack() as crowd:
        for _ in range(MAX_CONNECTIONS + 1):
            connection = crowd.enter_context(dial(store))
            send(connection, Attach())
            assert read_metrics(store) == {}  # By now the desk has heard it.
        assert "128 apps" in reply(connection).text


def test_inputs_beyond_the_limit_are_refused(bystander):
    with pytest.raises(InputError, match=r"up to 512 MiB\. Use a smaller batch"):
        bystander.infer(np.zeros((MAX_SHARED_TENSOR_BYTES // 16 + 1, 4), np.float32))


def _dial_unless_crowded(store):
    try:
        return dial(store)
    except sdk.BusyError:
        return None


def test_a_caller_that_reads_no_answers_is_dropped(store, bystander):
    with opened(store) as connection, pytest.raises(ConnectionError):
        Exchange(connection).send(Call, {"x": X})
        for _ in range(100_000):
            connection.send(msgspec.json.encode(Call((Placed("x", "f4", (1, 4), 0, 16),))))


def test_every_type_of_tensor_crosses_unchanged():
    tensors = {
        "text": np.array([["é", ""], ["a\0b", "long" * 50]], object),
        "scalar": np.array(1.5, np.float16),
        "empty": np.zeros((0, 3), np.int64),
        "mask": np.array([True, False, True]),
        "strided": np.arange(24, dtype=np.uint8).reshape(2, 3, 4).T,
    }
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with ours, theirs:
        Exchange(ours).send(Call, tensors)
        call, descriptor = receive(theirs, msgspec.json.Decoder(FromApp))
        found = Exchange(theirs).read(call.tensors, descriptor)
    assert list(found) == list(tensors)
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(found[name], tensor, strict=True)


def test_a_type_that_numpy_would_evaluate_is_refused():
    with pytest.raises(InputError, match="no known type"):
        Exchange(None).read((Placed("x", "08", (0,), 0, 0),), None)


def test_a_worker_that_is_out_of_memory_says_so_and_never_answers_from_old_inputs(bystander):
    [worker] = workers(os.getpid())
    before = worker.rlimit(psutil.RLIMIT_AS)
    worker.rlimit(psutil.RLIMIT_AS, (worker.memory_info().vms + 8 * MIB, before[1]))
    refusal = attempt(bystander, np.zeros((MIB, 4), np.float32))
    worker.rlimit(psutil.RLIMIT_AS, before)
    assert bystander.infer(X + 1)[0, 0] == 4
    assert isinstance(refusal, BusyError) and "memory" in str(refusal)
