"""`--task detect` and examples/camera.py, on the benchmarks' trained detector."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

import host_tools
from host_tools.evaluation.criteria import choose_criteria
from sdk.errors import InputError
from tests.sdk.accuracy.test_detections import answers, grids
from tests.tools import ROOT, edge, missing

DETECTOR = ROOT / "benchmarks/models/detector.onnx"
TROUSER = 1
CROP = {"fit": "crop", "scale": 1 / 255}


@pytest.fixture(scope="module")
def frames():
    """Wide pictures, each with a pair of trousers from (340, 130) to (460, 250)."""
    with np.load(ROOT / "examples/fashion.npz") as arrays:
        items = arrays["image"][arrays["labels"] == TROUSER][:12, 0]
    pictures = [Image.new("RGB", (640, 360)) for _ in items]
    for picture, item in zip(pictures, items, strict=True):
        picture.paste(Image.fromarray(np.uint8(item * 255)).resize((120, 120)), (340, 130))
    return np.stack(pictures)


def test_compare_finds_boxes_that_moved(frames, tmp_path):
    model = onnx.load(DETECTOR)
    model.graph.node[-1].output[0] = "unmoved"
    shift = np.eye(14, 1, dtype=np.float32) * 4
    model.graph.initializer.append(onnx.numpy_helper.from_array(shift, "shift"))
    model.graph.node.append(onnx.helper.make_node("Add", ["unmoved", "shift"], ["output0"]))
    onnx.save(model, moved := tmp_path / "moved.onnx")
    np.save(samples := tmp_path / "frames.npy", frames)
    options = ("--samples", samples, "--fit", "crop", "--scale", str(1 / 255), "--task", "detect")
    said = " ".join(edge("compare", DETECTOR, moved, *options, status=1).stdout.split())
    assert "inaccurate. The drop in detections" in said
    assert "'output0' as a box's centre and size, class scores (10)" in said


@pytest.mark.full
def test_quantize_is_judged_by_the_boxes(frames, tmp_path):
    result = host_tools.quantize(
        DETECTOR, tmp_path / "half.onnx", mode="fp16", samples={"images": frames},
        **CROP, task="detect",
    )  # fmt: skip
    assert result.accuracy.measure == "detection_drop"
    assert result.accuracy.value < 0.1


@pytest.mark.full
def test_a_model_that_ends_in_top_k_is_judged_on_the_boxes_before_it(frames, tmp_path):
    ending = onnx.parser.parse_graph("""g (float[1,14,720] output0) => (float[1,20,6] found)
        <int64[2] sizes = {4, 10}, int64[1] most = {20}> {
        cells = Transpose <perm = [0, 2, 1]> (output0)
        boxes, scores = Split <axis = 2> (cells, sizes)
        best = ReduceMax <axes = [2]> (scores)
        kind = ArgMax <axis = 2> (scores)
        number = Cast <to = 1> (kind)
        top, places = TopK <axis = 1> (best, most)
        rows = Concat <axis = 2> (boxes, best, number)
        found = GatherND <batch_dims = 1> (rows, places)
    }""")
    model = onnx.load(DETECTOR)
    model.graph.node.extend(ending.node)
    model.graph.initializer.extend(ending.initializer)
    model.graph.output[0].CopyFrom(ending.output[0])
    onnx.save(model, path := tmp_path / "listing.onnx")
    options = {"samples": {"images": frames}, **CROP, "task": "detect"}
    result = host_tools.compare(path, path, **options)
    assert (result.accuracy.measure, result.accuracy.verdict) == ("detection_drop", "passed")
    assert any("class scores (10)" in note for note in result.notes)


class RealSamples:
    synthetic, labels, sequences = False, None, ()


def chosen(outputs, names=(), **options):
    return choose_criteria(options, RealSamples(), answers(outputs), names)


def test_without_the_task_a_plain_detector_faces_both_measures():
    criteria, notes = chosen(grids(3))
    assert (criteria.head.classes, criteria.snr_limit("y")) == (3, 20)
    assert "--task detect" in notes[0]
    assert chosen(grids(3), task="detect")[0].snr_limit("y") == 10
    criteria, notes = chosen(np.random.default_rng(0).normal(size=(3, 64, 16)))
    assert (criteria.head, notes) == (None, ())


def test_what_cannot_be_judged_by_boxes_is_an_error():
    with pytest.raises(InputError, match=r"no rows of a box.*--metric"):
        chosen(np.ones((3, 10)), task="detect")
    with pytest.raises(InputError, match=r"2 class names. Give --class-names"):
        chosen(grids(3), ("cat", "dog"), task="detect")
    with pytest.raises(InputError, match="finds no box"):
        chosen(grids(3) / [1, 1, 1, 1, 10, 10, 10], task="detect")


def test_the_camera_example_puts_boxes_on_the_frame(frames, tmp_path):
    try:
        import cv2
    except ImportError:
        missing("OpenCV")
    host_tools.build(DETECTOR, bundle := tmp_path / "d.edge", **CROP, variants=["onnx-fp32"])
    clip, photo, drawn = (tmp_path / name for name in ("clip.avi", "photo.png", "drawn.png"))
    video = cv2.VideoWriter(str(clip), cv2.VideoWriter.fourcc(*"MJPG"), 10, (640, 360))
    for frame in frames[:3]:
        video.write(frame)
    video.release()
    Image.fromarray(frames[0]).save(photo)

    def watch(source):
        command = [sys.executable, ROOT / "examples/camera.py", bundle, source, drawn]
        env = {**os.environ, "PYTHONPATH": str(ROOT)}
        return subprocess.run(command, capture_output=True, text=True, timeout=200, env=env)

    for source, count in ((clip, 3), (photo, 1)):
        lines = watch(source).stdout.splitlines()
        assert len(lines) == count
        for line in lines:
            assert line.startswith("Trouser ")
            left, top, right, bottom = map(int, line.split(" at ")[1].split())
            np.testing.assert_allclose([(left + right) / 2, top, bottom], [400, 130, 250], atol=12)
    assert cv2.imread(str(drawn))[bottom, left].tolist() == [0, 255, 0]
    refused = watch(tmp_path / "absent.mp4")
    assert refused.returncode == 1
    assert "Cannot read a frame" in refused.stderr
