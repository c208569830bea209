"""`sdk.pipeline`, on a real store and a real runtime, with no agent."""

import itertools
import os
import queue
import signal
import threading

import numpy as np
import pytest

import sdk
from sdk.app import frames as frame_calls
from sdk.app.channel_order import order_of
from sdk.interface import Interface, StateTensor
from sdk.limits import MAX_PIPELINE_FRAMES
from tests.bundles import X, _fields, install
from tests.processes import eventually
from tests.serving import run_app

EITHER_THREAD = pytest.mark.parametrize("read_in_thread", [True, False])


def install_flattener(root, factor):
    """A classifier whose logits are a 2x2 frame's twelve values, times `factor`."""

    def tensor(name, shape):
        sizes = _fields(*((1, _fields((1, size))) for size in shape))
        return _fields((1, name), (2, _fields((1, _fields((1, 1), (2, sizes))))))

    x, y = sdk.TensorSpec("x", "float32", (1, 3, 2, 2)), sdk.TensorSpec("y", "float32", (1, 12))
    graph = _fields(
        (1, _fields((1, "x"), (2, "flat"), (4, "Flatten"))),
        (1, _fields((1, "flat"), (1, "factor"), (2, "y"), (4, "Mul"))),
        (2, "flattener"),
        (5, _fields((2, 1), (8, "factor"), (9, np.float32(factor).tobytes()))),
        (11, tensor("x", x.shape)),
        (12, tensor("y", y.shape)),
    )
    file = _fields((1, 8), (7, graph), (8, _fields((2, 13))))
    preparation = sdk.Preparation("x", 2, 2, "nchw", "rgb", "stretch", 1, (0,), (1,))
    interface = Interface((x,), (y,), preparation=preparation)
    return install(root, 1, variants={"onnx-fp32": file}, interface=interface)[:8]


def our_threads():
    return [each for each in threading.enumerate() if each.name.startswith("edgeship-pipeline")]


def grey(level):
    return np.full((2, 2, 3), level, np.uint8)


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGE_STORE", str(tmp_path))
    yield tmp_path
    assert not our_threads()


@pytest.fixture
def model(store):
    install_flattener(store, 1)
    return sdk.load("scaler")


def levels(model, frames, **options):
    results = sdk.pipeline(model.infer_image, frames, channels="rgb", **options)
    return (each.output.item(0) for each in results)


@EITHER_THREAD
def test_a_camera_may_reuse_its_buffer(model, read_in_thread):
    frames = np.random.RandomState(0).randint(0, 256, (40, 6, 8, 3), np.uint8)

    def camera(buffer):
        for frame in frames:
            buffer[:] = frame
            yield buffer

    options = {"channels": "bgr", "top": 2}
    source = camera(frames[0].copy()[..., ::-1])
    results = list(sdk.pipeline(model.classify, source, read_in_thread=read_in_thread, **options))
    assert [each.output for each in results] == [model.classify(x, **options) for x in frames]
    np.testing.assert_array_equal([each.input for each in results], frames)
    assert order_of("scaler", results[0].input) == "bgr"  # So `keep` need not be told.


def test_tensors_give_what_infer_does(store):
    install(store, 2)
    buffer = X.copy()
    inputs = ({"x": np.add(buffer, 1, out=buffer)} for _ in range(9))
    outputs = [each.output["y"] for each in sdk.pipeline(sdk.load("scaler").infer, inputs)]
    np.testing.assert_array_equal(outputs, [2 * (X + n) for n in range(1, 10)])
    assert list(sdk.pipeline(sdk.load("scaler").infer, [])) == []


@EITHER_THREAD
def test_the_next_frame_is_prepared_once_and_while_the_model_runs(model, read_in_thread, prepared):
    run = model._source.loaded.run

    def run_until_the_next_is_prepared(feeds):
        eventually(lambda: len(prepared) == 2)
        return run(feeds)

    model._source.loaded.run = run_until_the_next_is_prepared
    assert list(levels(model, map(grey, (1, 2)), read_in_thread=read_in_thread)) == [1, 2]
    assert prepared == [1, 2]


@pytest.fixture
def prepared(monkeypatch):
    """The level of each frame that has been preprocessed."""
    seen, prepare = [], frame_calls.prepare_image

    def noting(pixels, *arguments):
        tensor = prepare(pixels, *arguments)
        seen.append(pixels.item(0))
        return tensor

    monkeypatch.setattr(frame_calls, "prepare_image", noting)
    return seen


def test_no_result_waits_for_a_later_frame(model):
    camera = queue.Queue()
    results = levels(model, map(grey, iter(lambda: camera.get(timeout=60), None)))
    for level in range(5):
        camera.put(level)
        assert next(results) == level
    camera.put(None)
    assert list(results) == []


def test_an_iterator_can_stay_on_its_own_thread(model):
    readers = set()
    frames = (readers.add(threading.current_thread()) or grey(n) for n in range(9))
    assert list(levels(model, frames, read_in_thread=False)) == list(range(9))
    assert readers == {threading.current_thread()}


@EITHER_THREAD
def test_it_reads_only_a_little_ahead_and_stops_at_a_break(model, read_in_thread):
    read = []
    frames = (read.append(n) or grey(n) for n in itertools.count())
    for level in levels(model, frames, read_in_thread=read_in_thread):
        if read_in_thread:
            eventually(lambda level=level: len(read) >= level + MAX_PIPELINE_FRAMES)
        assert len(read) <= level + MAX_PIPELINE_FRAMES
        if level == 5:
            break
    assert not our_threads()


@EITHER_THREAD
@pytest.mark.parametrize("error", [sdk.InputError, OSError])
def test_an_error_comes_in_its_place(model, read_in_thread, error, monkeypatch):
    failed, seen = [], []
    monkeypatch.setattr(model._source.loaded.meter, "failed", lambda *call: failed.append(call))

    def frames():
        yield from map(grey, range(4))
        if error is OSError:
            raise OSError("unplugged")
        yield from (None, grey(9))

    with pytest.raises(error, match=r"unplugged|NoneType"):
        seen.extend(levels(model, frames(), read_in_thread=read_in_thread))
    assert (seen, len(failed)) == ([0, 1, 2, 3], error is sdk.InputError)


def test_a_frame_that_an_update_overtakes_is_prepared_again(model, store, prepared):
    loaded, versions = model._source.loaded, [model.version]
    run = loaded.run

    def run_through_an_update(feeds):
        eventually(lambda: len(prepared) == 2)
        versions.append(install_flattener(store, 2))
        eventually(lambda: model.version == versions[1])
        return run(feeds)

    loaded.run = run_through_an_update
    results = sdk.pipeline(model.infer_image, map(grey, (5, 7)), channels="rgb")
    assert [(each.output.item(0), each.version) for each in results] == [*zip((5, 14), versions)]
    assert prepared == [5, 7, 7]


def test_ctrl_c_ends_the_wait_and_a_blocked_iterator_is_named(model, monkeypatch, caplog):
    monkeypatch.setattr("sdk.base.background.stages.PIPELINE_CLOSE_SECONDS", 0.05)
    taken, plugged_in = threading.Event(), threading.Event()

    def frames():
        yield grey(1)
        taken.wait(60)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        plugged_in.wait(60)
        yield grey(2)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            for _ in levels(model, frames()):
                taken.set()
    finally:
        signal.signal(signal.SIGINT, before)
    assert "still waiting for its iterator" in caplog.text
    plugged_in.set()
    eventually(lambda: not our_threads())


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_child_needs_its_own_pipeline_and_an_open_one_lets_the_app_exit(store):
    install(store, 2)
    result = run_app("""
import itertools, os
model, x = sdk.load("scaler"), [[1, 1, 1, 1]]
results = sdk.pipeline(model.infer, itertools.repeat(x))
next(results)
if os.fork() == 0:
    try:
        next(results)
    except sdk.InputError as error:
        own = sdk.pipeline(model.infer, [x, x])
        print(error, [each.output.item(0) for each in own], flush=True)
    os._exit(0)
os.wait()
print(next(results).output.item(0))
""")
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.endswith("Start another in the child. [2.0, 2.0]\n2.0\n")


def test_mistakes_are_refused_before_a_frame_is_read(model, store):
    for method, inputs, options, message in (
        (model, [], {}, "Give it a loaded model's"),
        (model.classify, [], {"top": 0}, "`top` is 0"),
        (model.detect, [], {"confidence": 25}, "`confidence` is 25"),
        (model.classify, grey(1), {}, "is one frame"),
        (model.classify, 0, {}, "or a generator"),
    ):
        with pytest.raises(sdk.InputError, match=message):
            sdk.pipeline(method, inputs, channels="rgb", **options)
    with pytest.raises(TypeError, match="channels"):
        sdk.pipeline(model.detect, [])
    x, y = (sdk.TensorSpec(name, "float32", ("N", 4)) for name in "xy")
    install(store, 2, interface=Interface((x,), (y,), state=(StateTensor("y", "x", (1, 4)),)))
    with pytest.raises(sdk.InputError, match="has a state"):
        sdk.pipeline(sdk.load("scaler").infer, [X])
