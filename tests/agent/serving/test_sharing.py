"""Shared serving, as an app sees it."""

import os
import signal
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import sdk
from agent.serving import access
from sdk.app import deployed
from sdk.errors import BusyError, InferenceError, InputError, UnavailableError
from sdk.ipc import channel
from sdk.limits import MAX_QUEUED_CALLS
from tests.bundles import X, install, scaler
from tests.processes import eventually
from tests.serving import LARGE, attempt, error_on_large, run_app, workers


def my_workers():
    return workers(os.getpid())


def test_results_and_errors_are_those_of_a_call_in_process(store, open_desk):
    install(store.root, 3, variants=error_on_large(3))
    open_desk()
    here, shared = sdk.load("scaler"), sdk.load("scaler", shared=True)
    assert (here.shared, shared.shared, shared.fallback) == (False, True, None)
    assert (shared.version, shared.inputs, shared.variant) == (
        here.version,
        here.inputs,
        "onnx-fp32",
    )
    for rows in (1, 0, 1_500_000, 2):
        batch = np.tile(X, (rows, 1))
        np.testing.assert_array_equal(shared.infer(batch), here.infer(batch), strict=True)
    first = shared.infer({"x": X})["y"]
    shared.infer(X + 1)
    assert first.flags.owndata and first.flags.writeable
    assert first.tolist() == (X * 3).tolist()
    for bad, kind in ((LARGE, InferenceError), (X[0], InputError), ({"z": X}, InputError)):
        ours, theirs = attempt(here, bad), attempt(shared, bad)
        assert (type(theirs), str(theirs)) == (kind, str(ours))
    assert shared.infer_with_version(X)[1] == here.version


def test_threads_and_forked_children_each_get_their_own_answers(open_desk):
    open_desk()
    app = run_app(
        """
import os
from concurrent.futures import ThreadPoolExecutor
model = sdk.load("scaler", shared=True)
def calls(seed):
    return all((model.infer(X + seed + n) == (X + seed + n) * 2).all() for n in range(200))
child = os.fork()
with ThreadPoolExecutor(4) as pool:
    assert all(pool.map(calls, range(5000 * bool(child), 9000, 1000)))
assert not child or os.waitpid(child, 0)[1] == 0
"""
    )
    assert app.returncode == 0, app.stderr


def test_a_shared_model_follows_deployments_and_unused_workers_end(store, open_desk):
    open_desk(idle_limit=1)
    model, pinned = (sdk.load("scaler", shared=True, follow=each) for each in (True, False))
    install(store.root, 3)
    eventually(lambda: model.infer(X)[0, 0] == 3)
    install(store.root, 4)
    eventually(lambda: model.infer(X)[0, 0] == 4)
    eventually(lambda: not my_workers())
    store.delete_unused(())
    assert (model.infer(X)[0, 0], pinned.infer(X)[0, 0], model.shared) == (4, 2, True)


@pytest.mark.parametrize(("follow", "killed"), [(True, False), (False, True)])
def test_the_agent_is_used_before_a_slower_candidate_and_only_while_it_runs(
    store, open_desk, monkeypatch, follow, killed
):
    install(store.root, 3, variants={"onnx-fp16": scaler(3), "onnx-fp32": scaler(3, padding=b".")})
    open_here = deployed.open_here

    def lacking_fp16(config):
        if config.precision == "fp16":
            raise UnavailableError("This app has another runtime.")
        return open_here(config)

    monkeypatch.setattr(deployed, "open_here", lacking_fp16)
    model = sdk.load("scaler", follow=follow)
    assert (model.variant, model.shared) == ("onnx-fp32", False)
    assert "another runtime" in model.fallback
    desk = open_desk()
    eventually(lambda: model.shared)
    assert (model.variant, model.fallback, model.infer(X)[0, 0]) == ("onnx-fp16", None, 3)
    assert sdk.load("scaler", shared=False).variant == "onnx-fp32"
    with monkeypatch.context() as patch:
        if killed:  # Then its socket stays behind.
            patch.setattr("pathlib.Path.unlink", lambda *_, **__: None)
        desk.stop()
    assert store.socket.exists() == killed
    assert (model.infer(X)[0, 0], model.variant) == (3, "onnx-fp32")


def test_a_killed_worker_is_replaced_unnoticed_and_a_hung_one_gives_an_error(open_desk, caplog):
    open_desk(call_limit=2)
    model = sdk.load("scaler", shared=True)
    [first] = my_workers()
    first.kill()
    eventually(lambda: "ended with SIGKILL" in caplog.text)
    assert model.infer(X)[0, 0] == 2

    [second] = my_workers()
    second.suspend()
    eventually(lambda: all(psutil.Process(t.id).status() == "stopped" for t in second.threads()))
    # It never read the call, so that is safely sent again to its successor.
    assert model.infer(X)[0, 0] == 2
    assert "hung" in caplog.text and not second.is_running()


@pytest.fixture
def stuck_on_large(tmp_path, monkeypatch):
    """In new processes, a call with `LARGE` lasts until the returned file exists."""
    release = tmp_path / "release"
    (tmp_path / "sitecustomize.py").write_text(
        f"""
import os, time, onnxruntime
run = onnxruntime.InferenceSession.run
def stuck(self, names, feeds):
    while feeds["x"].max() == 1000 and not os.path.exists({str(release)!r}):
        time.sleep(0.02)
    return run(self, names, feeds)
onnxruntime.InferenceSession.run = stuck
"""
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return release


def test_a_call_that_hangs_is_an_error_and_the_next_one_works(open_desk, stuck_on_large):
    open_desk(call_limit=1)
    model = sdk.load("scaler", shared=True)
    with pytest.raises(InferenceError, match="crashed, hung"):
        model.infer(LARGE)
    assert model.infer(X)[0, 0] == 2


def test_the_queue_is_bounded(open_desk, stuck_on_large):
    open_desk()
    model = sdk.load("scaler", shared=True)
    with ThreadPoolExecutor(MAX_QUEUED_CALLS + 3) as pool:
        calls = [pool.submit(attempt, model, LARGE) for _ in range(MAX_QUEUED_CALLS + 3)]
        eventually(lambda: sum(call.done() for call in calls) == 3)
        stuck_on_large.touch()
    kinds = [type(call.result()) for call in calls]
    assert (kinds.count(BusyError), kinds.count(np.ndarray)) == (3, MAX_QUEUED_CALLS)


def test_an_interrupted_call_does_not_hand_its_answer_to_the_next(open_desk, stuck_on_large):
    open_desk()
    model = sdk.load("scaler", shared=True)
    main = threading.get_ident()
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.3, signal.pthread_kill, (main, signal.SIGUSR1)).start()
            model.infer(LARGE)
    finally:
        signal.signal(signal.SIGUSR1, before)
    stuck_on_large.touch()
    assert model.infer(X)[0, 0] == 2


def test_what_cannot_be_shared_says_why(store, open_desk, tmp_path, monkeypatch):
    with pytest.raises(UnavailableError, match="edge-agent run"):
        sdk.load("scaler", shared=True)
    (tmp_path / "model.onnx").write_bytes(scaler(2))
    with pytest.raises(InputError, match="Deploy it first"):
        sdk.load(tmp_path / "model.onnx", shared=True)

    open_desk()
    for module in (channel, deployed):
        monkeypatch.setattr(module, "SUPPORTED", False)
    with pytest.raises(UnavailableError, match="needs Linux"):
        sdk.load("scaler", shared=True)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_a_user_outside_the_group_is_told_to_join_it(store, open_desk):
    open_desk()
    code = """
import os, pathlib
from sdk.store.reader import Store
os.chdir(sys.argv[1]), os.setgroups([int(sys.argv[2])]), os.setgid(54321), os.setuid(54321)
read_metrics(Store(pathlib.Path()))
"""
    assert run_app(code, store.root, str(os.getegid())).returncode == 0
    assert "Join the group" in run_app(code, store.root, "54321").stderr


def test_only_the_agents_group_may_connect(store, open_desk):
    store.socket.parent.mkdir(mode=0o777)
    open_desk()
    found = [path.stat() for path in (store.socket.parent, store.socket)]
    assert [stat.S_IMODE(each.st_mode) for each in found] == [0o750, 0o660]
    assert {each.st_gid for each in found} == {os.getegid()}
    detail = access.finding(store).detail
    assert f"{store.root}:/store:ro" in detail and f"--group-add {os.getegid()}" in detail
