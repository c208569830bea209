"""Preparing pictures, and `Model.infer_image`."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from msgspec.structs import replace

import sdk
from sdk.interface import Preparation
from sdk.processing.images import place_image, prepare_image
from tests.image_bundles import LETTERBOX, install_image_scaler
from tests.processes import eventually

PLAIN = Preparation("x", 30, 44, "nhwc", "rgb", "stretch", 1.0, (0.0,), (1.0,))
FITS = [replace(PLAIN, fit=fit, crop_share=0.875) for fit in ("stretch", "crop", "letterbox")]


def picture(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGE_STORE", str(tmp_path))
    install_image_scaler(tmp_path, 2)
    return tmp_path


@pytest.mark.parametrize("fit", ["stretch", "crop"])
@pytest.mark.parametrize(
    "size", [(1, 1), (2, 900), (7, 5), (30, 44), (30, 91), (31, 45), (480, 640), (1500, 2100)]
)
def test_resizing_is_pillows_antialiased_bilinear_without_its_rounding(size, fit):
    image = pytest.importorskip("PIL.Image")
    pixels, window = picture(*size, 3), None
    if fit == "crop":
        step = 0.875 * min(size[0] / 30, size[1] / 44)
        left, top = (size[1] - 44 * step) / 2, (size[0] - 30 * step) / 2
        window = (left, top, size[1] - left, size[0] - top)
    planes = [image.fromarray(pixels[..., channel].astype(np.float32)) for channel in range(3)]
    wanted = np.dstack([np.asarray(x.resize((44, 30), image.BILINEAR, window)) for x in planes])
    prepared = prepare_image(pixels, replace(PLAIN, fit=fit, crop_share=0.875))
    np.testing.assert_allclose(prepared[0], wanted, atol=0.02)


def test_fine_stripes_become_grey_rather_than_coarse_stripes():
    stripes = np.tile(np.array([0, 255], np.uint8), (100, 101))
    assert np.abs(prepare_image(stripes, PLAIN)[0, :, 1:-1] - 127.5).max() < 6


@pytest.mark.parametrize("size", [(30, 44), (50, 37)])
@pytest.mark.parametrize("preparation", FITS)
def test_views_and_channel_orders_give_the_same_tensor(preparation, size):
    rgb = picture(*size, 3)
    wanted, bgr = prepare_image(rgb, preparation), rgb[..., ::-1].copy()
    with_alpha = np.dstack([bgr, picture(*size)])
    for frame, channels in [
        (bgr, "bgr"),
        (rgb[..., ::-1], "bgr"),
        (bgr[..., ::-1], "rgb"),
        (with_alpha, "bgr"),
        (with_alpha[..., 2::-1], "rgb"),
        (np.asfortranarray(rgb), "rgb"),
        (rgb.repeat(2, 0).repeat(3, 1)[::2, ::3], "rgb"),
        (rgb[::-1, ::-1].copy()[::-1, ::-1], "rgb"),
    ]:
        frame.flags.writeable = False
        prepared = prepare_image(frame, preparation, channels=channels)
        np.testing.assert_allclose(prepared, wanted, atol=1e-3)
        assert prepared.flags.c_contiguous


def test_layout_order_type_and_padding_follow_the_preparation():
    pixels = picture(16, 20, 3)
    padded = np.pad(pixels, ((0, 0), (2, 2), (0, 0)), constant_values=114)
    wanted = ((padded / 255 - (0.1, 0.2, 0.3)) / 0.5).transpose(2, 0, 1)
    np.testing.assert_allclose(prepare_image(pixels, LETTERBOX)[0], wanted, atol=1e-6)
    signed = replace(PLAIN, height=16, width=20, channels="bgr", mean=(128.0,))
    prepared = prepare_image(pixels, signed, "int8")
    assert prepared.dtype == np.int8
    np.testing.assert_array_equal(prepared[0], pixels[..., ::-1].astype(int) - 128)
    grey = prepare_image(pixels, replace(signed, channels="grey"), channels="bgr")
    np.testing.assert_allclose(grey[0, ..., 0], pixels @ (0.114, 0.587, 0.299) - 128, atol=1e-3)


@pytest.mark.parametrize("size", [(120, 301), (333, 200)])
@pytest.mark.parametrize("preparation", FITS)
def test_a_placement_leads_back_to_the_spot_in_the_frame(preparation, size):
    frame, (y, x) = np.zeros(size, np.uint8), (size[0] // 2 - 25, size[1] // 2 + 30)
    frame[y - 12 : y + 12, x - 12 : x + 12] = 255
    seen = prepare_image(frame, replace(preparation, pad_value=0))[0, ..., 0]
    centre = [((np.indices(seen.shape)[axis] + 0.5) * seen).sum() / seen.sum() for axis in (1, 0)]
    placement = place_image(frame, preparation)
    np.testing.assert_allclose(placement.to_frame([centre * 2]), [[x, y, x, y]], atol=0.4)
    assert placement.to_frame(np.zeros((0, 4))).shape == (0, 4)
    with pytest.raises(sdk.InputError, match="without scores"):
        placement.to_frame([1, 2, 3, 4, 0.9])


def test_a_placement_moves_a_detections_box_and_nothing_else():
    placement = sdk.Placement(0.5, 0.5, 0, 80)
    moved = placement.to_frame([[[10, 90, 20, 100, 0.75, 17]]])
    assert moved.tolist() == [[[20, 20, 40, 40, 0.75, 17]]]
    assert placement.to_frame(np.zeros((0, 6))).shape == (0, 6)
    for ambiguous in ([10, 90, 20, 100, 30, 110], [10, 90, 20, 100, 0.1, 0.2, 0.3, 0.4]):
        with pytest.raises(sdk.InputError, match="without scores"):
            placement.to_frame([ambiguous])


def test_a_model_prepares_a_frame_as_it_records(store):
    model, frame = sdk.load("scaler"), picture(40, 120, 3)
    wanted = 2 * prepare_image(frame[..., ::-1].copy(), LETTERBOX)
    np.testing.assert_allclose(model.infer_image(frame, channels="bgr"), wanted, atol=1e-5)
    assert model.placement(frame) == sdk.Placement(0.2, 0.2, 0, 4)


@pytest.mark.parametrize(
    ("frame", "channels", "message"),
    [
        (None, "bgr", "is a NoneType"),
        (picture(8, 8, 3) / 255, "rgb", "float64"),
        (picture(3, 8, 8), "rgb", r"\(3, 8, 8\)"),
        (picture(0, 8, 3), "rgb", r"\(0, 8, 3\)"),
        (picture(8, 8, 3), "yuv", "'rgb' or 'bgr'"),
        (picture(8, 8, 3), "grey", "for one channel"),
    ],
)
def test_a_bad_frame_is_refused(store, frame, channels, message):
    with pytest.raises(sdk.InputError, match=message):
        sdk.load("scaler").infer_image(frame, channels=channels)


def test_a_preparation_is_never_guessed(store):
    install_image_scaler(store, 2, preparation=None)
    model = sdk.load("scaler")
    with pytest.raises(sdk.InputError, match="--preprocess"):
        model.infer_image(picture(16, 24, 3), channels="rgb")
    with pytest.raises(sdk.InputError, match="--preprocess"):
        model.placement(picture(16, 24, 3))


def test_other_inputs_go_beside_the_frame(store):
    install_image_scaler(store, 2, gain_is_input=True)
    model, frame = sdk.load("scaler"), picture(9, 9, 3)
    answer = model.infer_image(frame, channels="rgb", other_inputs={"gain": [5]})
    np.testing.assert_allclose(answer, 5 * prepare_image(frame, LETTERBOX))
    with pytest.raises(sdk.InputError, match="Add gain"):
        model.infer_image(frame, channels="rgb")
    with pytest.raises(sdk.InputError, match="The frame is the input 'x'"):
        model.infer_image(frame, channels="rgb", other_inputs={"gain": [5], "x": answer})


def test_threads_with_frames_of_their_own_sizes_go_through_a_switch(store):
    model, stop, seen = sdk.load("scaler"), threading.Event(), set()

    def watch(index):
        frame = picture(30 + index, 50, 3)
        prepared = prepare_image(frame, LETTERBOX)
        while not stop.wait(0.001):
            answer = model.infer_image(frame, channels="rgb")
            [factor] = [f for f in (2, 3) if np.allclose(answer, f * prepared)]
            seen.add((index, factor))

    with ThreadPoolExecutor(4) as pool:
        watchers = [pool.submit(watch, index) for index in range(4)]
        try:
            eventually(lambda: len(seen) == 4)
            install_image_scaler(store, 3)
            eventually(lambda: len(seen) == 8)
        finally:
            stop.set()
            for watcher in watchers:
                watcher.result()
