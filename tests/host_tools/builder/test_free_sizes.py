"""Images as samples for a model whose height or width is free."""

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image

import host_tools
import sdk
from agent.race.workers import _frame_extremes
from host_tools.builder.pipeline import build_files
from sdk.bundle.archive import open_bundle
from sdk.errors import InputError
from sdk.interface import FreeSides, Preparation
from sdk.processing.images import place_image, prepare_image
from tests.host_tools.builder import models
from tests.host_tools.builder.models import normal
from tests.released import run_released

pytestmark = pytest.mark.usefixtures("shared_worker")

PLAIN = {"fit": "stretch", "scale": 1 / 255, "variants": ["onnx-fp32"]}
OLD_APP = """
import numpy as np, sdk, pathlib
model = sdk.load(pathlib.Path(sys.argv[1]))
print(model.infer(np.zeros((1, 3, 8, 16), "f")).shape)
try:
    model.infer_image(np.zeros((8, 16, 3), "B"), channels="rgb")
except sdk.InputError:
    print("refused")
"""


def frame(height, width, seed=0):
    return np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)


@pytest.fixture
def pictures(tmp_path):
    (folder := tmp_path / "pictures").mkdir()
    for index in range(40):
        Image.fromarray(frame(20 + index % 7, 18 + index % 11, index)).save(folder / f"{index}.png")
    return folder


def pyramid(folder, **options):
    """It adds a map at an eighth of the size back to the whole, so it needs multiples of 8."""
    text = """g (float[N,3,H,W] x) => (float[N,8,H,W] y) {
        a = Conv <pads = [1,1,1,1]> (x, w)
        small = AveragePool <kernel_shape = [8,8], strides = [8,8]> (a)
        large = Resize(small, , scales)
        y = Add(a, large)
    }"""
    weights = {"w": normal(8, 3, 3, 3), "scales": np.float32([1, 1, 8, 8])}
    return models.save(folder / "m.onnx", text, **options, **weights)


def reader(folder, rows):
    """It pools away a height of `rows`, or of up to twice that, but its file does not say so."""
    text = f"""g (float[N,3,H,W] x) => (float[N,3,W] y) {{
        line = AveragePool <kernel_shape = [{rows},1], strides = [{rows},1]> (x)
        same = Mul(line, line)
        y = Squeeze(same, axis)
    }}"""
    return models.save(folder / "m.onnx", text, axis=np.array([2]))


def test_frames_of_any_size_are_prepared_and_inside_the_checked_range(tmp_path, pictures):
    options = {**PLAIN, "variants": ["onnx-int8"], "max_side": 150}
    host_tools.build(pyramid(tmp_path), bundle := tmp_path / "m.edge", samples=pictures, **options)
    model = sdk.load(bundle)
    assert (model.variant, model.inputs[0].shape) == ("onnx-int8", ("N", 3, "H", "W"))
    assert model.preparation.free == FreeSides(True, True, 8, 8)
    for size, prepared in {(3, 5): (8, 8), (43, 61): (40, 64), (720, 1280): (80, 144)}.items():
        assert model.infer_image(frame(*size), channels="rgb").shape[2:] == prepared
        corner = model.placement(frame(*size)).to_frame([prepared[::-1]])
        np.testing.assert_allclose(corner, [size[::-1]], rtol=1e-5)
    with open_bundle(bundle) as opened:
        manifest = opened.release.member("").manifest
    assert manifest.variant("onnx-int8").guard.ranges[0].sizes[2:] == ((8, 144), (8, 144))
    on_jetson = replace(manifest, accelerators=("tensorrt",))
    assert _frame_extremes(on_jetson) == {"x": ((1, 3, 8, 8), (1, 3, 144, 144))}


@pytest.mark.full
def test_the_first_release_runs_tensors_and_refuses_frames(tmp_path):
    host_tools.build(pyramid(tmp_path), tmp_path / "m.edge", **PLAIN)
    assert run_released(OLD_APP, tmp_path / "m.edge").split("\n")[:2] == [
        "(1, 8, 8, 16)",
        "refused",
    ]


def test_a_size_in_the_metadata_is_used_and_the_input_stays_free(tmp_path, pictures):
    path = pyramid(tmp_path, metadata={"imgsz": "[32, 48]"})
    interface = build_files(path, {**PLAIN, "samples": pictures}, tmp_path).interface
    assert str(interface.preparation).startswith("stretch to 48x32,")
    assert interface.inputs[0].shape == ("N", 3, "H", "W")


def test_a_height_that_the_file_leaves_open_is_found_or_asked_for(tmp_path, pictures):
    def built(rows, **options):
        options |= {**PLAIN, "samples": pictures}
        return str(build_files(reader(tmp_path, rows), options, tmp_path).interface.preparation)

    with pytest.raises(InputError, match="--image-height 48"):
        built(48)
    assert "a height of 48 and a width of 1 to 3200," in built(48, image_height=48)
    text = "g (float[N,3,H,W] x) => (float[N,3,1,W] y) { y = MatMul(w, x) }"
    exact = models.save(tmp_path / "exact.onnx", text, w=normal(1, 32))
    assert "a height of 32 and" in str(build_files(exact, PLAIN, tmp_path).interface.preparation)
    with pytest.raises(InputError, match="fails on the sizes that were tried"):
        built(48, image_height=100)


@pytest.mark.parametrize(
    ("fit", "size", "width"),
    [
        ("stretch", (24, 101), 200),
        ("letterbox", (24, 101), 208),
        ("crop", (24, 103), 200),
        ("letterbox", (49, 98), 96),
        ("stretch", (10, 9000), 320),
        ("stretch", (900, 1), 16),
    ],
)
def test_a_free_width_keeps_the_frames_shape_within_its_bounds(fit, size, width):
    free = FreeSides(False, True, 8, 16)
    preparation = Preparation("x", 48, 320, "nhwc", "rgb", fit, 1, (0,), (1,), free=free)
    assert prepare_image(frame(*size), preparation).shape == (1, 48, width, 3)
    centre = place_image(frame(*size), preparation).to_frame([width / 2, 24])
    np.testing.assert_allclose(centre, np.divide(size[::-1], 2), atol=0.5)
