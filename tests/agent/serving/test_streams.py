"""Streams, and plain calls that bring a state, in process and through the agent."""

import gc
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import sdk
from sdk.app.state import routing
from sdk.errors import InferenceError, InputError
from tests.bundles import X, install
from tests.lossy import INSIDE, OUTSIDE, install_clipping
from tests.processes import eventually
from tests.release_bundles import install_release
from tests.serving import LARGE, workers
from tests.stateful import install_summing, interface, summing

ZEROS = np.zeros_like(X)
both_ways = pytest.mark.parametrize("shared", [False, True])


def times(answer):
    """How many times `X` the answer is."""
    assert (answer == X * answer[0, 0]).all()
    return answer[0, 0]


def update(store, model, factor):
    version = install_summing(store.root, factor)
    eventually(lambda: model.version == version)
    return version


def step(model, state):
    """One plain call. The app keeps its state as lists."""
    outputs, version = model.infer_with_version({"x": X, "sum": state})
    return outputs["sum_out"].tolist(), version


@both_ways
def test_each_stream_owns_its_state(store, open_desk, shared):
    install_summing(store.root, 1)
    open_desk()
    model = sdk.load("scaler", shared=shared)
    with model.stream() as first, model.stream() as second:
        assert [spec.name for spec in (*first.inputs, *first.outputs)] == ["x", "y"]
        first.infer(X)[:] = 99
        assert times(second.infer(X)) == times(model.infer({"x": X, "sum": ZEROS})["y"]) == 1
        assert {name: times(y) for name, y in first.infer({"x": X}).items()} == {"y": 2}
        for bad, error, said in (
            (LARGE, InferenceError, "Gather"),
            (X[0], InputError, "batch axis"),
            (np.tile(X, (2, 1)), InputError, "made for 1"),
            ({"x": X, "sum": X}, InputError, "feeds the state 'sum' itself"),
        ):
            with pytest.raises(error, match=said):
                first.infer(bad)
        assert times(first.infer(X)) == 3
        first.reset()
        assert times(first.infer(np.tile(X, (2, 1)))) == 1
        assert times(second.infer(X)) == 2
    with pytest.raises(InputError, match="closed"):
        first.infer(X)


def test_a_stream_keeps_its_version_through_updates_and_clean_up(store, open_desk):
    old = install_summing(store.root, 1)
    desk = open_desk()
    model = sdk.load("scaler", shared=True)

    def is_stored():
        gc.collect()
        store.delete_unused(())
        return any(store.root.glob(f"versions/{old}*"))

    with model.stream() as stream:
        stream.infer(X)
        for factor in (10, 100, 1000):
            update(store, model, factor)
        assert is_stored()
        for worker in workers(os.getpid()):
            worker.kill()
        eventually(lambda: not workers(os.getpid()))
        assert times(stream.infer(X)) == 2
        desk.stop()
        open_desk()
        assert (times(stream.infer(X)), stream.version) == (3, old)
        stream.reset()
        assert times(stream.infer(X)) == 1
    eventually(lambda: not is_stored())
    assert times(model.stream().infer(X)) == 1000


def test_a_stream_starts_from_a_given_state_also_after_reset(store):
    install_summing(store.root, 1)
    model, learnt = sdk.load("scaler"), X * 7
    with model.stream(start={"sum": learnt}) as stream:
        learnt[:] = 0
        assert [times(stream.infer(X)) for _ in range(2)] == [8, 9]
        stream.reset()
        with pytest.raises(InputError, match="a `start` of that size"):
            stream.infer(np.tile(X, (2, 1)))
        assert times(stream.infer(X)) == 8
    for wrong, said in (({"sum_out": X}, r"is \['sum'\]"), (X, "dict"), ({"sum": X[0]}, "shape")):
        with pytest.raises(InputError, match=said):
            model.stream(start=wrong)


def test_threads_take_turns_in_one_stream(store):
    install_summing(store.root, 1)
    with sdk.load("scaler").stream() as stream, ThreadPoolExecutor(4) as pool:
        assert sorted(map(times, pool.map(stream.infer, [X] * 200))) == list(range(1, 201))


@both_ways
def test_a_members_stream_outlasts_updates_and_removal_and_says_so(
    store, open_desk, shared, caplog
):
    def release(factor):
        summer = {"factor": factor, "variants": summing(factor), "interface": interface()}
        return install_release(store.root, {"vad": summer, "other": 2})[:8]

    old = release(1)
    open_desk()
    member, whole = (sdk.load(name, shared=shared) for name in ("ocr/vad", "ocr"))
    with whole.snapshot() as snapshot:
        streams = [member.stream(), snapshot["vad"].stream()]
    for count, factor in enumerate((10, 100), 1):
        version = release(factor)
        eventually(lambda: member.version == whole.version == version)  # noqa: B023
        assert [times(each.infer(X)) for each in streams] == [count, count]
    assert caplog.text.count(f"a stream stays on {old}") == 1
    store.remove("ocr")
    gc.collect()
    store.delete_unused(())
    for worker in workers(os.getpid()):
        worker.kill()
    eventually(lambda: not workers(os.getpid()))
    assert [times(each.infer(X)) for each in streams] == [3, 3]


def test_a_forked_child_does_not_wait_for_its_parents_thread(store):
    install_summing(store.root, 1)
    inside, done = threading.Event(), threading.Event()

    class Slow:
        def __array__(self, *_, **__):
            inside.set()
            done.wait(30)
            return X

    with sdk.load("scaler").stream() as stream, ThreadPoolExecutor(1) as pool:
        pool.submit(stream.infer, Slow())
        inside.wait(30)
        if (child := os.fork()) == 0:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(20)
                os._exit(int(times(stream.infer(X))))
            finally:
                os._exit(99)
        done.set()
        assert os.WEXITSTATUS(os.waitpid(child, 0)[1]) == 1


def test_the_fallback_carries_a_stream_on(store):
    # The lossy variant is told apart by its factor.
    files = {"onnx-int8": summing(1)["onnx-fp32"], "onnx-int8-fallback": summing(2)["onnx-fp32"]}
    install_clipping(store, 1, files=files, interface=interface())
    model, beyond = sdk.load("scaler"), np.float32([[1, 2, 3, -1]])
    with model.stream() as stream:
        assert [stream.infer(x)[0, 0] for x in (X, beyond, X)] == [1, 3, 4]
    assert model.unchecked_calls == 1


def test_a_stream_of_a_model_without_state_only_keeps_the_version(store):
    install_clipping(store, 2)
    model = sdk.load("scaler")
    with model.stream() as stream:
        version = install(store.root, 3)
        eventually(lambda: model.version == version[:8])
        for x in (INSIDE, OUTSIDE):
            np.testing.assert_array_equal(stream.infer(x), x * 2)


def test_a_forked_child_goes_on_with_a_copy_of_the_state(store):
    install_summing(store.root, 1)
    with sdk.load("scaler").stream() as stream:
        stream.infer(X)
        if (child := os.fork()) == 0:
            try:
                os._exit(int(times(stream.infer(X))))
            finally:
                os._exit(99)
        assert os.WEXITSTATUS(os.waitpid(child, 0)[1]) == times(stream.infer(X)) == 2


def test_a_plain_call_is_answered_by_the_version_that_made_its_state(store, caplog):
    old = install_summing(store.root, 1)
    model = sdk.load("scaler")
    early, _ = step(model, ZEROS)
    new = update(store, model, 10)
    late, version = step(model, ZEROS)
    assert (version, caplog.messages) == (new, [])
    for _ in range(2):
        (early, first), (late, second) = step(model, early), step(model, late)
        assert (first, second) == (old, new)
    assert (early[0][0], late[0][0]) == (3, 30)
    assert len(caplog.messages) == 1
    assert f"{old} answers the calls that bring its state" in caplog.text


def test_an_app_that_never_starts_afresh_still_leaves_a_version_that_is_rolled_back(store, caplog):
    good = install_summing(store.root, 1)
    model = sdk.load("scaler")
    bad = update(store, model, 10)
    state, _ = step(model, ZEROS)
    store.roll_back("scaler", store.pointer("scaler").active.version)
    eventually(lambda: model.version == good)
    assert step(model, state)[1] == good
    assert f"a state of {bad}, which was rolled back" in caplog.text


def test_a_state_that_the_app_changes_stays_until_it_starts_afresh(store):
    old = install_summing(store.root, 1)
    model, learnt = sdk.load("scaler"), X * 7
    state, _ = step(model, learnt)
    new = update(store, model, 10)
    assert step(model, np.float32(state) * 0.9)[1] == old
    state, version = step(model, learnt)
    assert version == step(model, np.float32(state) * 0.9)[1] == new


def test_a_state_whose_version_is_gone_is_never_taken_in_silence(store, caplog, monkeypatch):
    old = install_summing(store.root, 1)
    model = sdk.load("scaler")
    state, _ = step(model, ZEROS)
    monkeypatch.setattr(routing, "MAX_HELD_VERSIONS", 1)
    new = update(store, model, 10)
    step(model, ZEROS)
    for each in (model, sdk.load("scaler")):
        caplog.clear()
        assert step(each, state)[1] == new
        assert f"a state of {old}, which is not loaded any more" in caplog.text
    step(sdk.load("scaler"), X * 5)
    assert "cannot tell which version made the state" in caplog.text
