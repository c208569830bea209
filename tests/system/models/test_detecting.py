"""`detect` and `classify` on real models, against an independent decoder."""

import io
import json
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from msgspec.structs import replace
from PIL import Image

import host_tools
import sdk
from benchmarks.models.cache import from_wheel
from benchmarks.models.detector import MODEL, SIDE, ultralytics_export
from sdk.interface import Preparation
from sdk.processing.images import prepare_image
from tests.released import run_released
from tests.tools import ROOT, missing

try:
    import cv2

    from benchmarks.peers import opencv
except ImportError:
    opencv = None

FP32 = {"variants": ["onnx-fp32"]}
EXPORTED = {"author": "Ultralytics", "task": "detect", "imgsz": f"[{SIDE}, {SIDE}]"}


@pytest.fixture(autouse=True)
def _needs_opencv():
    if opencv is None:
        missing("OpenCV")


def scene(seed, size=(720, 1280)):
    """A frame of five items of clothing, which may overlap."""
    rng, frame = np.random.default_rng(seed), Image.new("RGB", size[::-1])
    with np.load(ROOT / "examples/fashion.npz") as arrays:
        items = rng.choice(arrays["image"][:, 0], 5)
    for item in items:
        side = int(rng.integers(220, 340))
        picture = Image.fromarray(np.uint8(item * 255)).resize((side, side))
        frame.paste(picture, tuple(int(rng.integers(each - side)) for each in size[::-1]), picture)
    return np.asarray(frame)


def assert_agrees(model, path, side, frames, **thresholds):
    session, count = onnxruntime.InferenceSession(path), 0
    for frame in frames:
        canvas, scale, padding = opencv.letterbox(frame, side)
        (output,) = session.run(None, {"images": opencv.blob(canvas)})
        decoded = opencv.decode(output, frame, scale, padding, **thresholds)
        wanted = [each for each in decoded if each[0][0] < each[0][2] and each[0][1] < each[0][3]]
        found = model.detect(frame, channels="bgr", **thresholds)
        assert [each.class_id for each in found] == [number for _, _, number in wanted]
        for ours, (box, score, _) in zip(found, wanted, strict=True):
            np.testing.assert_allclose(ours.box, box, atol=1)
            assert ours.score == pytest.approx(score, abs=0.01)
        count += len(found)
    assert count >= len(frames)


def with_metadata(source, path, **metadata):
    model = onnx.load(source)
    onnx.helper.set_model_props(model, {x.key: x.value for x in model.metadata_props} | metadata)
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("size", [(720, 1280), (960, 480), (96, 160), (333, 517), (1080, 1920)])
@pytest.mark.parametrize("side", [160, 320])
def test_the_letterbox_is_opencvs_with_it_or_without(size, side, monkeypatch):
    frame = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    yolo = Preparation("x", side, side, "nchw", "rgb", "letterbox", 1, (0,), (1,), antialias=False)
    wanted = opencv.letterbox(frame, side)[0].transpose(2, 0, 1)[None]
    grey = replace(yolo, channels="grey")
    # OpenCV is used from the second frame of a size.
    pairs = [(prepare_image(frame, yolo), prepare_image(frame[..., 0], grey)) for _ in range(3)]
    monkeypatch.delitem(sys.modules, "cv2")
    alone = prepare_image(frame, yolo)
    assert np.abs(alone - wanted).max() <= 1
    for in_colour, in_grey in pairs:
        np.testing.assert_array_equal(in_colour, alone)
        np.testing.assert_array_equal(in_grey, alone[:, :1])


def test_an_opencv_that_rounds_otherwise_is_not_used(monkeypatch):
    frame = np.random.default_rng(0).integers(0, 256, (75, 75, 3), np.uint8)
    plain = Preparation("x", 31, 31, "nchw", "rgb", "stretch", 1, (0,), (1,), antialias=False)
    monkeypatch.setattr(cv2, "INTER_LINEAR", cv2.INTER_LINEAR_EXACT)
    first, *later = (prepare_image(frame, plain) for _ in range(3))
    np.testing.assert_array_equal(later, [first, first])


def test_the_last_release_prepares_a_frame_as_the_check_did_or_not_at_all(tmp_path):
    frame = np.random.default_rng(0).integers(0, 256, (333, 517, 3), np.uint8)
    np.save(tmp_path / "frame.npy", frame)
    for name, resize in (("usual", None), ("fast", "opencv")):
        host_tools.build(MODEL, tmp_path / f"{name}.edge", preprocess="yolo", resize=resize, **FP32)
    code = """import numpy as np, os, sdk
os.chdir(sys.argv[1])
np.save("answer.npy", sdk.load("usual.edge").infer_image(np.load("frame.npy"), channels="rgb"))
print(sdk.load("fast.edge").preparation)"""
    assert run_released(code, tmp_path) == "None\n"
    ours = sdk.load(tmp_path / "usual.edge").infer_image(frame, channels="rgb")
    np.testing.assert_allclose(np.load(tmp_path / "answer.npy"), ours, atol=1e-3)
    assert not sdk.load(tmp_path / "fast.edge").preparation.antialias
    with pytest.raises(sdk.InputError, match="Leave it out to crop"):
        host_tools.build(MODEL, tmp_path / "x.edge", preprocess="imagenet", resize="opencv")


def test_commands_that_record_no_layout_still_refuse_a_wrong_one(tmp_path):
    with pytest.raises(sdk.InputError, match="--layout detr does not fit"):
        host_tools.compare(MODEL, MODEL, layout="detr")
    with pytest.raises(sdk.InputError, match="--layout logits does not fit"):
        host_tools.quantize(MODEL, tmp_path / "out.onnx", mode="fp16", layout="logits")


@pytest.mark.full
def test_a_torchscript_export_needs_no_option(tmp_path):
    import torch

    layers = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 8), torch.nn.Flatten(), torch.nn.Softmax(1))
    said = {"author": "Ultralytics", "task": "classify", "names": {0: "cat", 1: "dog"}}
    traced = torch.jit.trace(layers, torch.rand(1, 3, 8, 8))
    traced.save(
        path := tmp_path / "pets.torchscript", _extra_files={"config.txt": json.dumps(said)}
    )
    host_tools.build(path, tmp_path / "pets.edge", **FP32)
    found = sdk.load(tmp_path / "pets.edge").classify(scene(0), channels="rgb")
    assert {each.name for each in found} == set(sdk.load(path).class_names) == {"cat", "dog"}


def test_the_projects_detector_as_a_bundle_and_as_a_plain_file(tmp_path):
    path = with_metadata(MODEL, tmp_path / "detector.onnx", **EXPORTED)
    host_tools.build(MODEL, tmp_path / "detector.edge", preprocess="yolo", resize="opencv", **FP32)
    frames = [scene(0), scene(1), scene(2, (800, 600))]
    for model in (sdk.load(tmp_path / "detector.edge"), sdk.load(path)):
        assert_agrees(model, path, SIDE, frames)
        assert_agrees(model, path, SIDE, frames, confidence=0.02, iou=0.7)
        best = model.detect(frames[0], channels="rgb")[0]
        assert best.name == model.class_names[best.class_id]
    with pytest.raises(sdk.InputError, match=r"is a detector.*Call `detect`"):
        model.classify(frames[0], channels="rgb")
    with pytest.raises(sdk.InputError, match="`confidence` is 25"):
        model.detect(frames[0], channels="rgb", confidence=25)
    with pytest.raises(sdk.InputError, match="does not record how its images are prepared"):
        sdk.load(MODEL).detect(frames[0], channels="rgb")
    rotated = sdk.load(with_metadata(path, tmp_path / "obb.onnx", task="obb"))
    with pytest.raises(sdk.InputError, match="rotated"):
        rotated.detect(frames[0], channels="rgb")


def test_an_exported_classifier_needs_no_options(tmp_path):
    exported = {**EXPORTED, "task": "classify", "imgsz": "[28, 28]"}
    path = with_metadata(ROOT / "examples/fashion.onnx", tmp_path / "fashion.onnx", **exported)
    host_tools.build(path, tmp_path / "fashion.edge", **FP32)
    model = sdk.load(tmp_path / "fashion.edge")
    with np.load(ROOT / "examples/fashion.npz") as arrays:
        image = arrays["image"][:1]
    powers = np.exp(model.infer(image)[0])
    frame = np.pad(np.uint8(np.rint(image[0, 0] * 255)), ((0, 0), (6, 6)), constant_values=255)
    best, second = model.classify(frame, channels="grey", top=2)
    assert (best.class_id, best.name) == (9, "Ankle boot")
    wanted = np.sort(powers / powers.sum())[:-3:-1]
    np.testing.assert_allclose([best.score, second.score], wanted, atol=1e-3)


@pytest.mark.full
def test_a_real_ultralytics_export_needs_only_samples(tmp_path):
    photo = Image.open(io.BytesIO(from_wheel("scikit-image==0.26.0", "skimage/data/astronaut.png")))
    pictures = [
        photo.resize((1280, 720), box=(0, 0, 512, 288)),
        photo.resize((600, 800), box=(64, 0, 448, 512)),
        photo.resize((640, 480), box=(100, 0, 420, 240)),
    ]
    (folder := tmp_path / "photos").mkdir()
    for number, picture in enumerate(pictures):
        picture.save(folder / f"{number}.png")
    path, frames = ultralytics_export(), [np.asarray(x)[..., ::-1].copy() for x in pictures]
    host_tools.build(path, tmp_path / "yolo.edge", samples=folder, **FP32)
    for model in (sdk.load(tmp_path / "yolo.edge"), sdk.load(path)):
        assert_agrees(model, path, 320, frames)
        assert_agrees(model, path, 320, frames, confidence=0.01)
        assert model.detect(frames[0], channels="bgr")[0].name.startswith("FACE")
        assert model.infer(np.zeros((1, 3, 64, 96), np.float32)).shape == (1, 22, 126)


def test_a_pipeline_finds_what_single_calls_do(tmp_path):
    host_tools.build(MODEL, bundle := tmp_path / "d.edge", preprocess="yolo", **FP32)
    model, options = sdk.load(bundle), {"channels": "bgr", "confidence": 0.1, "iou": 0.3}
    frames = [scene(0), scene(1, (480, 640)), scene(2)[..., ::-1], scene(3)[::2, 100:]]
    wanted = [model.detect(frame, **options) for frame in frames]
    assert all(wanted)
    assert [each.output for each in sdk.pipeline(model.detect, frames, **options)] == wanted
