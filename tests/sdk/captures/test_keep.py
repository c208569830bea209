"""`keep` on a store that no agent serves."""

import logging
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import sdk
from sdk.app import channel_order
from sdk.app.keeping import keeper
from sdk.captures.capture import Capture
from sdk.captures.folder import CaptureFolder
from sdk.store.reader import Store
from tests.bundles import X, install
from tests.image_bundles import install_image_scaler
from tests.release_bundles import install_release
from tests.stateful import install_summing
from tests.tools import ROOT

FRAME = np.random.RandomState(0).randint(0, 256, (30, 40, 3), np.uint8)


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGE_STORE", str(tmp_path / "store"))
    monkeypatch.setattr(channel_order, "_stated", {})
    return tmp_path / "store"


def written(store):
    for thread in threading.enumerate():
        if thread.name == "edgeship-keep":
            thread.join()
    folder = CaptureFolder(store)
    return [Capture.decode(folder.read(each, 0, each.size)) for each in folder.held()]


def test_a_copy_or_a_crop_has_the_only_order_that_the_app_has_stated(store):
    install_image_scaler(store, 2)
    model, from_opencv = sdk.load("scaler"), FRAME[..., ::-1].copy()
    model.infer_image(np.zeros_like(FRAME), channels="bgr")
    model.keep(from_opencv, reason="operator corrected it")
    sdk.load("scaler").keep(from_opencv[5:20].copy())
    model.keep(FRAME.copy(), channels="rgb")
    from_opencv[:] = 0  # The camera fills its buffer again.
    whole, crop, stated = written(store)
    assert np.array_equal(whole.picture, FRAME) and np.array_equal(crop.picture, FRAME[5:20])
    assert np.array_equal(stated.picture, FRAME) and crop.about.has_channel_order
    assert (whole.about.reason, whole.about.version[:8]) == ("operator corrected it", model.version)


def test_a_frame_of_no_known_order_is_kept_as_it_lies_and_marked(store):
    install_image_scaler(store, 2)
    model, from_opencv = sdk.load("scaler"), FRAME[..., ::-1].copy()
    model.keep(from_opencv)
    model.infer_image(from_opencv[..., ::-1], channels="rgb")  # So the app has both orders.
    model.keep(from_opencv.copy())
    model.keep(from_opencv)
    *unknown, known = written(store)
    assert [each.about.has_channel_order for each in (*unknown, known)] == [False, False, True]
    assert all(np.array_equal(each.picture, from_opencv) for each in unknown)
    assert np.array_equal(known.picture, FRAME)
    with pytest.raises(sdk.InputError, match="uint8 pixels"):
        model.keep(FRAME[..., :2].copy())


def test_nothing_is_written_beside_a_link_where_the_agent_would_not_look(store, tmp_path):
    install(store, 2)
    (tmp_path / "link").symlink_to(store)
    assert keeper._is_own(Store(store)) and not keeper._is_own(Store(tmp_path / "link"))


def test_a_member_keeps_under_its_full_name_with_its_answer(store):
    version = install_release(store, {"det": 2, "rec": 3})
    with sdk.load("ocr").snapshot() as ocr:
        assert ocr["rec"].keep(X)
    [capture] = written(store)
    assert (capture.about.model, capture.about.version) == ("ocr/rec", version)
    assert np.array_equal(capture.inputs["x"], X) and np.array_equal(capture.outputs["y"], 3 * X)


def test_a_stream_keeps_a_step_with_the_state_that_it_began_with(store):
    install_summing(store, 2)
    model, ones = sdk.load("scaler"), np.ones((1, 4), np.float32)
    with model.stream() as stream:
        answers = [stream.infer(ones) for _ in range(3)]
        stream.keep(ones)
    model.keep(ones)
    model.keep(1000 * ones)  # The model fails on it.
    step, first, failed = written(store)
    assert np.array_equal(step.inputs["sum"], answers[1])
    assert np.array_equal(step.outputs["y"], answers[2])
    assert not first.inputs["sum"].any() and failed.inputs and not failed.outputs


def test_wrong_arguments_are_refused_at_once(store):
    install(store, 2)
    model = sdk.load("scaler")
    for inputs, options in (
        (X[:, :3], {}),
        (X, {"reason": "x" * 501}),
        (X, {"reason": None}),
        (X, {"other_inputs": {}}),
        (FRAME, {"channels": "rgb"}),
    ):
        with pytest.raises(sdk.InputError):
            model.keep(inputs, **options)
    assert not written(store)


def test_a_burst_survives_an_app_that_exits_at_once_and_a_forked_worker(store):
    install(store, 2)
    code = (
        "import multiprocessing, sdk; from tests.bundles import X\n"
        "model = sdk.load('scaler')\n"
        "burst = lambda: [model.keep(X + n) for n in range(40)]\n"
        "burst(); multiprocessing.get_context('fork').Process(target=burst).start()\n"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT, timeout=120)
    assert sorted(each.inputs["x"][0, 0] - X[0, 0] for each in written(store)) == sorted(
        2 * list(range(40))
    )


def test_inputs_wait_in_memory_for_another_users_agent_and_a_loss_is_logged(
    store, monkeypatch, caplog
):
    install(store, 2)
    model = sdk.load("scaler")
    monkeypatch.setattr(keeper, "MAX_WAITING_KEEPS", 2)
    with monkeypatch.context() as patch, caplog.at_level(logging.ERROR, "edgeship"):
        patch.setattr(os, "geteuid", lambda: store.stat().st_uid + 1)
        assert [model.keep(X) for _ in range(3)] == [True, True, False]
        assert not CaptureFolder(store).path.exists()
    assert len(written(store)) == 2
    assert "An input was not kept for 'scaler'" in caplog.text
