"""Samples that contradict the preparation are refused, and unusual pictures are not."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import host_tools
from host_tools.samples.loading import load_samples
from sdk.errors import InputError
from sdk.interface import Interface, TensorSpec
from tests.host_tools.builder.models import convolutions

SIDE = 12
INPUTS = (TensorSpec("x", "float32", ("N", 3, SIDE, SIDE)),)
# For each scale, its options and what it makes of pixels with their channels last.
SCALES = {
    "0 to 255": ({"fit": "stretch", "scale": 1}, lambda x: x * 1.0),
    "0 to 1": ({"preprocess": "yolo"}, lambda x: x / 255),
    "-1 to 1": ({"fit": "crop", "scale": 2 / 255, "mean": 1}, lambda x: x / 127.5 - 1),
    "imagenet": (
        {"preprocess": "imagenet"},
        lambda x: (x / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225),
    ),
}
PAIRS = [(stated, given) for stated in SCALES for given in SCALES if stated != given]
PLAIN = SCALES["0 to 255"][0]


@pytest.fixture
def load(tmp_path_factory):
    def load(source, inputs=INPUTS, **keywords):
        source = {"x": source} if isinstance(source, np.ndarray) else source
        folder = tmp_path_factory.mktemp("scratch")
        samples = load_samples({"samples": source, **keywords}, Interface(inputs, ()), folder)
        assert not samples.notes
        return np.concatenate([feed["x"] for feed in samples.feeds]).transpose(0, 2, 3, 1)

    return load


def pixels(low=0, high=255, resized=False, count=40):
    """Resizing in float leaves values between the levels."""
    values = np.random.default_rng(0).uniform(low, high, (count, SIDE, SIDE, 3))
    return values if resized else np.rint(values)


@pytest.mark.parametrize("resized", [False, True])
@pytest.mark.parametrize(("stated", "given"), PAIRS)
def test_floats_on_another_scale_are_refused_alone_and_in_a_mix(load, stated, given, resized):
    options, prepare = SCALES[stated]
    right, wrong = prepare(pixels(resized=resized)), SCALES[given][1](pixels(resized=resized))
    with pytest.raises(InputError, match=r"Row 0 of `samples`.*as uint8"):
        load(wrong, **options)
    with pytest.raises(InputError, match="Row 40 of `samples`"):
        load(np.concatenate([right, wrong[:8]]), **options)


@pytest.mark.parametrize("stated", ["0 to 255", "-1 to 1", "imagenet"])
@pytest.mark.parametrize(("low", "high", "resized"), [(0, 60, 0), (100, 140, 0), (0, 60, 1)])
def test_dim_floats_of_0_to_1_are_refused_too(load, stated, low, high, resized):
    with pytest.raises(InputError, match="not on the scale"):
        load(pixels(low, high, resized) / 255, **SCALES[stated][0])


def test_one_stray_sample_and_masks_are_refused(load):
    options, prepare = SCALES["-1 to 1"]
    with pytest.raises(InputError, match="Row 40 of"):
        load(np.concatenate([prepare(pixels()), pixels(count=1) / 255]), **options)
    with pytest.raises(InputError, match="from 0 to 1"):
        load(pixels(0, 1), **PLAIN)


@pytest.mark.parametrize("stated", SCALES)
def test_dim_pale_and_blank_pictures_that_were_prepared_are_taken(load, stated):
    options, prepare = SCALES[stated]
    floors = np.linspace(0, 200, 100)[:, None, None, None]
    for pictures in (
        *(pixels(*ends) for ends in [(0, 255), (0, 12), (128, 255), (125, 160), (230, 255)]),
        *(
            pixels(*ends, resized=True)
            for ends in [(0, 30), (64, 160), (100, 150), (135, 150), (200, 255)]
        ),
        pixels(-12, 267, resized=True),
        floors + pixels(0, 1, resized=True, count=100) * (255 - floors),
        np.concatenate([pixels(), pixels(0, 0), pixels(0, 1), pixels(255, 255)]),
    ):
        np.testing.assert_allclose(load(prepare(pictures), **options), prepare(pictures), 0, 1e-4)


@pytest.mark.parametrize("given", ["0 to 1", "-1 to 1", "imagenet"])
def test_unequal_means_do_not_hide_a_scale_that_is_far_too_small(load, given):
    caffe = {**PLAIN, "mean": (104, 117, 123)}
    with pytest.raises(InputError, match="not on the scale"):
        load(SCALES[given][1](pixels(60, 200, resized=True)), **caffe)
    assert load(pixels() - caffe["mean"], **caffe).max() == 255 - 104


def test_floats_of_0_to_1_that_were_cast_to_uint8_are_refused_unless_they_may_be_masks(load):
    cast, grey = pixels(0, 1).astype(np.uint8), (TensorSpec("x", "float32", (1, 1, SIDE, SIDE)),)
    for given, options in ((cast, PLAIN), (cast[..., 0], {**PLAIN, "scale": 0.5, "inputs": grey})):
        with pytest.raises(InputError, match=r"Row 0 of `samples`.*no pixel above 1"):
            load(given, **options)
    assert (load(cast[..., 0], grey, **PLAIN) == cast[..., :1]).all()
    assert load(np.concatenate([cast, pixels().astype(np.uint8)]), **PLAIN).max() == 255


def test_12_bits_are_refused_for_an_input_that_could_hold_them(load):
    inputs = (TensorSpec("x", "int32", INPUTS[0].shape),)
    with pytest.raises(InputError, match=r"Row 0 .* integers from .* gives 0 to 255"):
        load(pixels(0, 4095).astype(np.uint16), inputs, **PLAIN)
    assert (load(pixels().astype(np.uint16), inputs, **PLAIN) == pixels()).all()


@pytest.mark.parametrize("shape", [(40, -1), (4, 10, SIDE, SIDE, 3), (20, 6, SIDE, SIDE)])
def test_flattened_and_stacked_pixels_are_refused_by_name(load, shape):
    with pytest.raises(InputError, match=r"Row 0 of `samples`.*not one image"):
        load(pixels().astype(np.uint8).reshape(shape), **PLAIN)


def test_a_rounded_scale_and_padding_contradict_nothing(load):
    assert load(pixels() / 255, fit="crop", scale=0.0039).max() == 1
    options, prepare = SCALES["-1 to 1"]
    padded = prepare(pixels(128, 255))
    padded[:, :, 6:] = 0
    assert load(padded, **options).max() == 1


def test_the_order_of_colours_in_arrays_is_stated_for_a_bgr_model(load, tmp_path):
    rgb = pixels().astype(np.uint8)
    bgr = rgb[..., ::-1]
    with pytest.raises(InputError, match=r"unknown order.*--sample-channels bgr"):
        load(bgr, **PLAIN, channels="bgr")
    for order, given in (("rgb", rgb), ("bgr", bgr), ("bgr", bgr.transpose(0, 3, 1, 2))):
        assert (load(given, **PLAIN, channels="bgr", sample_channels=order) == bgr).all()
        assert (load(given, **PLAIN, sample_channels=order) == rgb).all()
    assert (load(rgb, **PLAIN) == rgb).all()

    grey = rgb[..., :1]
    for given in (grey, grey.repeat(3, axis=3)):
        assert (load(given, **PLAIN, channels="bgr") == grey).all()
    Image.fromarray(rgb[0]).save(tmp_path / "a.png")
    assert (load(tmp_path, **PLAIN, channels="bgr") == bgr[0]).all()
    for given, options in ((tmp_path, PLAIN), (grey, PLAIN), (pixels(), PLAIN), (pixels(), {})):
        with pytest.raises(InputError, match="--sample-channels has no effect"):
            load(given, **options, sample_channels="bgr")


def save_16_bits(path, values, white=65535):
    """Pillow writes no colour of this depth."""
    rows, is_colour = values.astype(">u2"), values.ndim == 3
    if path.suffix == ".pnm":
        path.write_bytes(f"P{5 + is_colour} {SIDE} {SIDE} {white}\n".encode() + rows.tobytes())
    elif is_colour:
        chunks = (
            b"IHDR" + struct.pack(">IIBBBBB", SIDE, SIDE, 16, 2, 0, 0, 0),
            b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)),
            b"IEND",
        )
        packed = (struct.pack(f">I{len(x)}sI", len(x) - 4, x, zlib.crc32(x)) for x in chunks)
        path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(packed))
    else:
        Image.fromarray(values.astype(np.uint16)).save(path)


def ramp(peak, colour=False):
    values = np.linspace(0, peak, SIDE * SIDE).round().reshape(SIDE, SIDE)
    return np.dstack([values] * 3) if colour else values


@pytest.mark.parametrize("bits", [8, 10, 12, 14])
@pytest.mark.parametrize(
    ("name", "colour"), [("a.png", 0), ("a.png", 1), ("a.tif", 0), ("a.pnm", 0), ("a.pnm", 1)]
)
def test_fewer_bits_in_a_16_bit_file_are_refused(load, tmp_path, name, colour, bits):
    Image.new("L", (SIDE, SIDE), 255).save(tmp_path / "white.png")
    save_16_bits(tmp_path / name, ramp(0.9 * 2**bits, colour))
    with pytest.raises(InputError, match=f"of the 16 bits are used in .*{name}.*with 8 bits"):
        load(tmp_path, **PLAIN)
    save_16_bits(tmp_path / name, ramp(65535, colour))
    assert np.abs(load(tmp_path, **PLAIN)[0] - ramp(255, colour=True)).max() <= 1


def test_dusk_is_taken_where_white_is_known(load, tmp_path):
    dusk = ramp(15)
    Image.fromarray(dusk.astype(np.uint8)).save(tmp_path / "8.png")
    save_16_bits(tmp_path / "stretched.png", dusk * 257)
    save_16_bits(tmp_path / "shifted.png", dusk * 256)
    save_16_bits(tmp_path / "stated.pnm", np.rint(dusk * 4095 / 255), white=4095)
    assert (load(tmp_path, **PLAIN) == dusk[..., None]).all()
    save_16_bits(tmp_path / "night.png", ramp(3000))
    save_16_bits(tmp_path / "day.png", ramp(60000))
    assert len(load(tmp_path, **PLAIN)) == 6
    for name in ("other camera 1.png", "other camera 2.png"):
        save_16_bits(tmp_path / name, ramp(4095))
    with pytest.raises(InputError, match=r"Only 12 .* camera 1\.png' and 1 more"):
        load(tmp_path, **PLAIN)


def test_pixels_beyond_16_bits_are_not_clipped(load, tmp_path):
    Image.fromarray(ramp(2**20).astype(np.int32)).save(tmp_path / "a.tif")
    with pytest.raises(InputError, match="over 16 bits"):
        load(tmp_path, **PLAIN)


@pytest.mark.parametrize(
    ("command", "output", "more"),
    [
        (host_tools.build, ["out.edge"], {}),
        (host_tools.quantize, ["out.onnx"], {"mode": "static"}),
        (host_tools.convert, ["out.tflite"], {"to": "tflite"}),
        (host_tools.compare, ["m.onnx"], {}),
        (host_tools.simplify, ["out.onnx"], {}),
        (host_tools.bench, [], {}),
    ],
)
def test_the_order_reaches_the_samples_in_every_command(
    tmp_path, monkeypatch, command, output, more
):
    monkeypatch.chdir(tmp_path)
    model = convolutions(tmp_path / "m.onnx")
    options = {"preprocess": "yolo", "shapes": {"x": (1, 3, SIDE, SIDE)}, "sample_channels": "bgr"}
    with pytest.raises(InputError, match="--sample-channels has no effect: it is for uint8"):
        command(model, *output, samples={"x": pixels() / 255}, **options, **more)
