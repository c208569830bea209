"""The guard at call time, on a real store and real runtimes, with no agent."""

import os
import threading

import numpy as np
import pytest
from msgspec.structs import replace

import sdk
from agent.state.probation import Probation
from agent.state.store_writer import StoreWriter
from sdk.bundle.guard import Fallback, Guard
from sdk.guard import runner as guarded
from sdk.runtimes.runner import Runner
from tests.bundles import Keys, X, install
from tests.lossy import FALLBACK, INSIDE, OUTSIDE, flip_a_bit, install_clipping, make_clipping
from tests.processes import eventually
from tests.serving import run_app


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGE_STORE", str(tmp_path / "store"))
    return StoreWriter(tmp_path / "store")


def test_only_a_call_outside_the_range_goes_to_the_fallback(store, caplog):
    install_clipping(store, 2)
    model = sdk.load("scaler")
    assert model.infer(INSIDE).tolist() == (2 * INSIDE).tolist()
    assert (model.variant, model.unchecked_calls) == ("onnx-int8", 0)
    assert model.infer(OUTSIDE).tolist() == (2 * OUTSIDE).tolist()
    named = model.infer({"x": -OUTSIDE})
    assert (type(named), named["y"].tolist()) == (dict, (-2 * OUTSIDE).tolist())
    assert np.isnan(model.infer(X * np.nan)).all()
    assert (model.variant, model.unchecked_calls, model.fallback) == ("onnx-int8", 3, None)
    [logged] = caplog.messages
    assert "with its float fallback: input 'x' has values beyond" in logged


@pytest.mark.full
def test_a_variant_on_openvino_is_guarded(store):
    pytest.importorskip("openvino")
    install_clipping(store, 2, runtime="openvino")
    app = """
model = sdk.load("scaler")
print("openvino" in sys.modules, model.infer(X).item(3), model.infer(LARGE).item(3), model.fallback)
"""
    assert run_app(app).stdout.split() == ["True", "8.0", "2000.0", "None"]


def test_a_bundle_file_is_guarded(tmp_path):
    model = sdk.load(Keys().bundle(tmp_path / "scaler.edge", 2, make=make_clipping))
    assert model.infer(OUTSIDE).tolist() == (2 * OUTSIDE).tolist()
    assert (model.variant, model.unchecked_calls) == ("onnx-int8", 1)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
def test_the_guard_works_on_both_sides_of_a_fork(store, tmp_path):
    install_clipping(store, 2)
    app = """
import os
models = [sdk.load(name) for name in sys.argv[1:]]
for _ in range(2):  # Before the fallback has loaded, and after.
    if os.fork() == 0:
        print(*(model.infer(LARGE).item(0) for model in models), flush=True)
        sys.exit()
    os.wait()
    print(*(model.infer(LARGE).item(0) for model in models), flush=True)
"""
    bundle = Keys().bundle(tmp_path / "scaler.edge", 2, make=make_clipping)
    result = run_app(app, "scaler", str(bundle))
    assert result.stdout.split() == ["2000.0"] * 8, result.stderr


def test_a_variant_whose_fallback_is_damaged_does_not_answer(store):
    before = install(store.root, 3)
    flip_a_bit(store, install_clipping(store, 2), FALLBACK)
    model = sdk.load("scaler")
    assert (model.version, model.infer(OUTSIDE).tolist()) == (before[:8], (3 * OUTSIDE).tolist())
    assert f"its fallback, {FALLBACK}, is damaged" in model.fallback


def test_the_fallback_stands_in_for_a_damaged_variant(store):
    flip_a_bit(store, install_clipping(store, 2), "onnx-int8")
    model = sdk.load("scaler")
    assert (model.variant, model.infer(OUTSIDE).tolist()) == (FALLBACK, (2 * OUTSIDE).tolist())
    assert "onnx-int8 on cpu: its stored file is damaged" in model.fallback


def test_a_pointer_that_names_no_fallback_runs_no_guarded_variant(store):
    install_clipping(store, 2)
    release = store.pointer("scaler").active
    bare = replace(release.race, candidates=(replace(release.race.selected, fallback=None),))
    store.switch("scaler", replace(release, race=bare))
    with pytest.raises(sdk.UnavailableError, match="runs only with its fallback"):
        sdk.load("scaler")


def test_an_app_that_can_run_no_fallback_is_answered_and_told(store, caplog):
    install_clipping(store, 2, fallbacks=[Fallback(FALLBACK, "litert")])
    model = sdk.load("scaler")
    eventually(lambda: model.fallback)
    assert "may be wrong" in model.fallback
    assert (model.infer(OUTSIDE).max(), model.unchecked_calls) == (20, 1)
    assert "without its float fallback" in caplog.messages[-1]
    if model._source.loaded.meter is not None:
        trial = Probation(version="0" * 64)
        trial.count(model._source.loaded.meter.take(), undisturbed=True)
        assert trial.metrics().warnings()[0].startswith("Answers may be wrong: 1 of the calls")


class Picky(Runner):
    """As an engine that was built for one size."""

    inputs = outputs = ()

    def __init__(self, rows):
        self.rows = rows

    def run(self, feeds):
        if len(feeds["x"]) != self.rows:
            raise sdk.InputError("another size")
        return {"y": self.rows}


def test_a_call_waits_a_bounded_time_for_the_fallback_and_others_do_not(monkeypatch):
    monkeypatch.setattr(guarded, "_WAIT_SECONDS", 0.05)
    began, may_end = threading.Event(), threading.Event()

    def load():
        began.set()
        may_end.wait(60)
        return Picky(2)

    runner, two_rows = guarded.GuardedRunner(Picky(1), Guard((), ()), [load]), np.ones((2, 4))
    try:
        assert began.wait(60)
        assert runner.run({"x": X}) == {"y": 1}
        with pytest.raises(sdk.BusyError, match="has not loaded"):
            runner.run({"x": two_rows})
    finally:
        may_end.set()
    eventually(lambda: runner.fallback)
    assert runner.run({"x": two_rows}) == {"y": 2}
