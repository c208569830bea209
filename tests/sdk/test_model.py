"""`sdk.infer` and `sdk.load`, on a real store and a real runtime, with no agent."""

import logging
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from msgspec.structs import replace

import sdk
from agent.state.store_writer import StoreWriter
from sdk.app.inputs import InputChecker
from tests.bundles import Keys, X, install, scaler
from tests.processes import eventually
from tests.tools import ROOT


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGE_STORE", str(tmp_path / "store"))
    install(tmp_path / "store", 2)
    return StoreWriter(tmp_path / "store")


def run_python(code):
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=200, env=env
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def flip_last_byte(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def active_variant(store, name="onnx-fp32"):
    return store.manifest(store.pointer("scaler").active.version).variant(name)


def test_an_array_gives_an_array_and_a_dict_gives_a_dict(store):
    np.testing.assert_array_equal(sdk.infer("scaler", X), 2 * X)
    assert list(sdk.infer("scaler", {"x": X})) == ["y"]
    assert sdk.infer("scaler", np.ones((3, 4), np.float32)).shape == (3, 4)
    assert sdk.infer("scaler", [[1, 2, 3, 4.5]])[0, 3] == 9
    np.testing.assert_array_equal(sdk.infer("scaler", X[:, ::-1]), 2 * X[:, ::-1])


def test_a_model_describes_itself(store):
    version = install(store.root, 3, metadata={"run": "7"})
    model = sdk.load("scaler")
    assert model.inputs == (sdk.TensorSpec("x", "float32", ("N", 4)),)
    assert (model.version, model.metadata) == (version[:8], {"run": "7"})
    assert (model.variant, model.provider, model.fallback) == ("onnx-fp32", "cpu", None)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (X.astype(np.float64), "is float64; 'scaler' takes float32"),
        (X.astype(np.uint8), "scale the pixels"),
        (X[0], r"has shape \(4\); 'scaler' takes \(N, 4\). Add a batch axis"),
        (X.reshape(2, 2), r"has shape \(2, 2\)"),
        ({"xx": X}, "no input 'xx'. Did you mean 'x'"),
        ({}, r"Add x: float32 \(N, 4\)"),
        (None, "is NoneType"),
        ("cat.png", "takes float32"),
    ],
)
def test_a_wrong_input_is_named(store, inputs, message):
    with pytest.raises(sdk.InputError, match=message):
        sdk.infer("scaler", inputs)


def test_python_values_take_the_models_type_and_a_sequence_is_refused():
    check = InputChecker("m", [sdk.TensorSpec("ids", "int32", ("N",))])
    assert [check.from_array(ids)["ids"].dtype for ids in ([], [1, 2])] == [np.int32] * 2
    with pytest.raises(sdk.InputError, match=r"'x' of 'm' is seq\(tensor"):
        InputChecker("m", [sdk.TensorSpec("x", "seq(tensor(float))", None)])


def test_an_unknown_name_gives_the_nearest(store):
    with pytest.raises(sdk.ModelNotFoundError, match="Did you mean 'scaler'"):
        sdk.infer("scalar", X)
    with pytest.raises(sdk.ModelNotFoundError):
        sdk.load("../models/scaler")


def test_each_thread_gets_its_own_answer(store):
    def call(value):
        return [sdk.infer("scaler", X * value) for _ in range(50)]

    with ThreadPoolExecutor(8) as pool:
        for value, answers in enumerate(pool.map(call, range(8))):
            assert all(np.array_equal(answer, 2 * value * X) for answer in answers)


def test_a_running_app_follows_deployments_without_a_failed_call(store):
    seen, stop = [], threading.Event()
    fixed = sdk.load("scaler", follow=False)

    def call():
        while not stop.wait(0.001):
            seen.append(float(sdk.infer("scaler", X)[0, 0]))

    with ThreadPoolExecutor(1) as pool:
        calls = pool.submit(call)
        try:
            for factor in (2, 3, 4, 5):
                install(store.root, factor)
                store.delete_unused(())
                eventually(lambda: calls.done() or factor in seen[-1:])  # noqa: B023
        finally:
            stop.set()
    calls.result()
    assert seen == sorted(seen)
    assert fixed.infer(X)[0, 0] == 2


def test_an_idle_app_follows_too(store):
    model = sdk.load("scaler")
    version = install(store.root, 3)
    eventually(lambda: model.version == version[:8])
    assert model.infer(X)[0, 0] == 3


def test_a_changed_interface_is_followed_only_by_loading_again(store, caplog):
    assert sdk.infer("scaler", {"x": X})["y"][0, 0] == 2
    with caplog.at_level(logging.WARNING):
        install(store.root, 3, input_name="pixels")
        eventually(lambda: "Load the model again" in caplog.text)
    assert sdk.infer("scaler", {"x": X})["y"][0, 0] == 2
    sdk.load("scaler")
    assert sdk.infer("scaler", {"pixels": X})["y"][0, 0] == 3


def test_clean_up_spares_a_version_while_a_reader_holds_it(store):
    held = sdk.load("scaler", follow=False)
    for factor in (3, 4, 5):
        install(store.root, factor)
    store.delete_unused(())
    assert len(list(store.versions.iterdir())) == 3
    del held

    def is_cleared():  # The watcher's thread may be looking at the model just now.
        store.delete_unused(())
        return len(list(store.versions.iterdir())) == 2

    eventually(is_cleared)


def test_a_damaged_file_never_answers_and_the_fallback_shows(store, caplog):
    install(store.root, 3, variants={"onnx-int8": scaler(3, padding=b"8"), "onnx-fp32": scaler(3)})
    flip_last_byte(store.blobs.path(active_variant(store, "onnx-int8").file))
    model = sdk.load("scaler")
    assert (model.variant, model.infer(X)[0, 0]) == ("onnx-fp32", 3)
    assert "damaged" in model.fallback
    assert "not as deployed" in caplog.text

    flip_last_byte(store.blobs.path(active_variant(store).file))
    model = sdk.load("scaler")
    assert model.infer(X)[0, 0] == 2
    assert "damaged" in model.fallback


@pytest.mark.parametrize("provider", ["acl", "coreml", "directml"])
def test_a_race_that_a_dropped_backend_won_still_serves(store, provider):
    active = store.pointer("scaler").active
    on_cpu = active.race.selected
    candidates = (replace(on_cpu, provider=provider), replace(on_cpu, verdict="slower"))
    store.switch("scaler", replace(active, race=replace(active.race, candidates=candidates)))
    model = sdk.load("scaler")
    assert (model.provider, model.infer(X)[0, 0]) == ("cpu", 2)
    assert f"cannot run onnxruntime on {provider}" in model.fallback


def test_a_damaged_pointer_has_a_spare(store):
    store.pointer_path("scaler").write_bytes(b"\0" * 100)
    assert sdk.infer("scaler", X)[0, 0] == 2


def test_a_file_that_cannot_be_read_counts_as_damaged(store):
    install(store.root, 3)
    for path in (store.blobs.path(active_variant(store).file), store.pointer_path("scaler")):
        path.unlink()
        path.symlink_to(path)  # Reading it fails, as on a worn card.
    model = sdk.load("scaler")
    assert (model.infer(X)[0, 0], "damaged" in model.fallback) == (2, True)


def test_clean_up_spares_the_last_healthy_version_until_a_newer_one_is(store):
    healthy = store.pointer("scaler").active.version
    store.set_health("scaler", healthy, "healthy")
    unproven = [install(store.root, factor) for factor in (3, 4, 5)]
    store.delete_unused(())
    assert {path.stem for path in store.versions.iterdir()} == {healthy, *unproven[1:]}
    assert store.roll_back("scaler", unproven[2]).previous.version == healthy
    assert store.roll_back("scaler", unproven[1]).active.version == healthy
    assert sdk.infer("scaler", X)[0, 0] == 2


def test_files_load_by_path(tmp_path):
    (tmp_path / "m.onnx").write_bytes(scaler(7))
    assert sdk.load(str(tmp_path / "m.onnx")).infer(X)[0, 0] == 7
    assert sdk.load(Keys().bundle(tmp_path / "m.edge", 8)).infer(X)[0, 0] == 8
    (tmp_path / "bad.onnx").write_text("not a model")
    for name in ("bad.onnx", "absent.onnx"):
        with pytest.raises(sdk.InputError, match=name):
            sdk.load(tmp_path / name)


def test_forked_children_answer_follow_and_exit(store):
    printed = run_python(f"""
import os, sys, time, sdk
from tests.bundles import X, install
model = sdk.load("scaler")
model.infer(X)
for task in ("nothing", "call", "follow"):
    if os.fork() == 0:
        if task == "call":
            assert model.infer(X)[0, 0] == 2
        if task == "follow":
            install({str(store.root)!r}, 3)
            while model.infer(X)[0, 0] != 3:
                time.sleep(0.05)
        del model
        sys.exit(0)
    print(os.wait()[1], end=" ", flush=True)
print(model.infer(X).shape)
""")
    assert printed == "0 0 0 (1, 4)"


def test_a_forked_child_starts_on_the_version_that_is_deployed_by_then(store):
    printed = run_python(f"""
import os, sdk
from tests.bundles import X, install
called, asked, pinned = (sdk.load("scaler", follow=follow) for follow in (True, True, False))
if os.fork() == 0:
    version = install({str(store.root)!r}, 3)
    print(called.infer(X)[0, 0], asked.version == version[:8], pinned.infer(X)[0, 0], flush=True)
    os._exit(0)
os.wait()
""")
    assert printed == "3.0 True 2.0"


def test_importing_loads_no_runtime_and_silences_telemetry():
    printed = run_python("""
import os, sys
del os.environ["ORT_DISABLE_TELEMETRY"]
import sdk, agent.cli
heavy = {"numpy", "onnx", "onnxruntime", "host_tools", "typer"}
print(heavy & set(sys.modules), os.environ["ORT_DISABLE_TELEMETRY"])
""")
    assert printed == "set() 1"
