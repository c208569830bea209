"""Pictures in and JSON out, from a real agent. Frames in a running app, across updates."""

import io
import json
import struct
import zlib

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image

import sdk
from agent.http.pictures import _describe_all
from host_tools.samples.images.files import read_picture
from sdk.interface import Head, Interface, Preparation, Scores, Table, TensorSpec
from sdk.processing.images import prepare_image
from tests.bundles import Keys, install
from tests.image_bundles import install_image_scaler
from tests.processes import Agent, eventually, free_port
from tests.system.models.test_detecting import scene
from tests.system.serving.test_http import fetch, wait_until_serving
from tests.tools import ROOT

STRETCH = Preparation("x", 16, 24, "nchw", "rgb", "stretch", 1 / 255, (0.0,), (1.0,))
# As the first release recorded it: with no layout.
DETECTOR = Interface(
    (TensorSpec("images", "float32", (1, 3, 192, 192)),),
    (TensorSpec("output0", "float32", (1, 14, 720)),),
    Preparation("images", 192, 192, "nchw", "rgb", "crop", 1 / 255, (0.0,), (1.0,)),
    tuple("abcdefghij"),
)
DETECT, CLASSIFY = "/v2/models/finder/detect", "/v2/models/scaler/classify"
PIXELS = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)


def install_detector(store, factor=1, **changes):
    variants = {"onnx-fp32": (ROOT / "benchmarks/models/detector.onnx").read_bytes()}
    return install(
        store, factor, "finder", variants=variants, interface=replace(DETECTOR, **changes)
    )


def encoded(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("pictures"), free_port()
    install_detector(folder / "store")
    # Its "classes" are the values of its input, so an answer shows what was decoded.
    install_image_scaler(folder / "store", 1, STRETCH, scores=Scores("y", "none"))
    with Agent(Keys().config(folder / "store", http=f"127.0.0.1:{port}"), folder) as agent:
        wait_until_serving(agent, port)
        yield port, folder / "store"
    assert "Traceback" not in agent.log, agent.log


def test_http_shared_and_in_process_find_the_same(served, monkeypatch):
    port, store = served
    monkeypatch.setenv("EDGE_STORE", str(store))
    frame = scene(0)
    here, shared = (sdk.load("finder", follow=False, shared=each) for each in (False, True))
    found = here.detect(frame, channels="rgb", confidence=0.1, iou=0.6)
    assert found
    assert shared.detect(frame, channels="rgb", confidence=0.1, iou=0.6) == found
    body = encoded(Image.fromarray(frame))
    status, answer = fetch(port, f"{DETECT}?confidence=0.1&iou=0.6", body)
    assert (status, answer["version"]) == (200, here.version)
    assert answer["results"] == [
        {"box": list(each.box), "score": each.score, "class_id": each.class_id, "name": each.name}
        for each in found
    ]


def test_the_list_and_the_metadata(served):
    assert fetch(served[0], "/v2/models")[1] == {"models": [{"name": "finder"}, {"name": "scaler"}]}
    described = fetch(served[0], "/v2/models/finder")[1]
    assert described["class_names"] == list("abcdefghij")
    assert {"fit": "crop", "width": 192}.items() <= described["preprocessing"].items()


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(Image.fromarray(PIXELS), "JPEG", exif=exif)


FILES = {
    "turned": turned(),
    "cmyk": encoded(Image.fromarray(PIXELS).convert("CMYK"), "JPEG"),
    "16 bits": encoded(Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 255)),
    **{mode: encoded(Image.fromarray(PIXELS).convert(mode)) for mode in ("L", "LA", "P", "RGBA")},
}


@pytest.mark.parametrize("kind", FILES)
def test_a_picture_is_read_as_a_sample_is(served, tmp_path, kind):
    (tmp_path / "picture").write_bytes(FILES[kind])
    pixels = read_picture(tmp_path / "picture").pixels
    assert pixels.shape[:2] == ((40, 30) if kind == "turned" else (30, 40))
    results = fetch(served[0], f"{CLASSIFY}?top=9999", FILES[kind])[1]["results"]
    scores = [each["score"] for each in sorted(results, key=lambda each: each["class_id"])]
    np.testing.assert_allclose(scores, prepare_image(pixels, STRETCH).ravel(), atol=1e-6)


def claiming(width, height):
    """A small PNG whose header claims another size."""
    header = b"IHDR" + struct.pack(">II", width, height) + FILES["L"][24:29]
    return FILES["L"][:12] + header + struct.pack(">I", zlib.crc32(header)) + FILES["L"][33:]


REFUSED = {
    "large": (DETECT, claiming(6000, 6000), 413, "Shrink it"),
    "vast": (DETECT, claiming(60000, 60000), 413, "Shrink it"),
    "long": (DETECT, claiming(70000, 1), 413, "Shrink it"),
    "empty": (DETECT, b"", 400, "not a JPEG or PNG"),
    "gif": (DETECT, encoded(Image.fromarray(PIXELS), "GIF"), 400, "not a JPEG or PNG"),
    "cut": (DETECT, FILES["RGBA"][:999], 400, "unreadable"),
    "12 bits": (DETECT, encoded(Image.fromarray(np.uint16([[7, 4095]]))), 400, "12 of the 16"),
    "misspelt": (f"{DETECT}?confidance=1", FILES["L"], 400, "Did you mean 'confidence'"),
    "nan": (f"{DETECT}?iou=nan", FILES["L"], 400, "from 0 to 1"),
    "twice": (f"{DETECT}?iou=1&iou=0", FILES["L"], 400, "twice"),
    "fraction": (f"{CLASSIFY}?top=1.5", FILES["L"], 400, "whole number"),
    "none": (f"{CLASSIFY}?top=0", FILES["L"], 400, "from 1 up"),
    "task": ("/v2/models/scaler/detect", FILES["L"], 400, "is a classifier"),
    "absent": ("/v2/models/absent/detect", FILES["L"], 404, "No model"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_request_is_told_why(served, case):
    path, body, status, message = REFUSED[case]
    answer = fetch(served[0], path, body)
    assert (answer[0], message in answer[1]["error"]) == (status, True), answer


def test_masks_and_keypoints_as_json():
    mask, points = np.array([[1, 0, 0], [1, 1, 0]], bool), np.float32([[1, 2, 0.5]])
    [described] = _describe_all([sdk.Detection((0, 0, 2, 2), 1.0, 0, "a", points, lambda: mask)])
    assert json.loads(json.dumps(described["mask"])) == {"size": [2, 3], "counts": [0, 2, 1, 1, 2]}
    assert described["keypoints"] == [[1, 2, 0.5]]


def test_an_app_follows_an_update_only_while_it_finds_the_same(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("EDGE_STORE", str(tmp_path))
    head, frame = Head(Table("output0", True), False, 10), scene(0)
    install_detector(tmp_path)
    model = sdk.load("finder")
    found = model.detect(frame, channels="rgb")
    recorded = install_detector(tmp_path, head=head)
    eventually(lambda: recorded.startswith(model.version))
    model = sdk.load("finder")
    install_detector(tmp_path, unknown_layout="no sample shows it")
    eventually(lambda: "`detect` cannot read the new version" in caplog.text)
    install_detector(tmp_path, head=head, class_names=tuple("ABCDEFGHIJ"))
    eventually(lambda: "class 0 'a' became 'A'" in caplog.text)
    assert model.detect(frame, channels="rgb") == found
    assert sdk.load("finder").detect(frame, channels="rgb")[0].name == found[0].name.upper()
