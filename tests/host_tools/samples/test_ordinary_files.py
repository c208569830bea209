"""Paths, names and options as people have them, through `edge build`."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from host_tools.cli.app import run
from tests.host_tools.builder import models

COLOURS = {"a": "red", "b": "lime", "c": "blue"}
IMAGES = ("--shape", "x=1x3x8x6", "--fit", "stretch", "--scale", "1/255")


@pytest.fixture
def build(tmp_path, shared_worker, monkeypatch, capsys):
    """Works beside m.onnx, which names the strongest colour, and a folder of its classes."""
    monkeypatch.chdir(tmp_path)
    text = "g (float[N,3,H,W] x) => (float[N,3] y) { a = GlobalAveragePool(x)  y = Flatten(a) }"
    models.save("m.onnx", text)
    for name, colour in COLOURS.items():
        Path("images", name).mkdir(parents=True)
        Image.new("RGB", (9, 7), colour).save(f"images/{name}/0.png")

    def build(*options, model="m.onnx", output="m.edge", status=0):
        # The worker stays in the folder where it started.
        files = (str(tmp_path / model), "-o", output)
        ended = run(["build", *files, "--variant", "onnx-fp32", *options, "--json"])
        result = json.loads(capsys.readouterr().out)
        assert ended == status, result
        return result

    return build


def test_odd_paths_and_links_give_the_same_version(build):
    clean = build("--samples", "images", *IMAGES)["version"]
    no_text = [os.fsdecode(b"\xff")] if sys.platform == "linux" else []
    for name in ("my files (1)", "模型 ü", *no_text):
        Path(name).mkdir()
        Path(name, "m.onnx").symlink_to("../m.onnx")
        shutil.copytree("images", f"{name}/images")
        files = {"model": f"{name}/m.onnx", "output": f"{name}/m.edge"}
        assert build("--samples", f"{name}/images", *IMAGES, **files)["version"] == clean
        assert "Cannot read" in build("--samples", f"{name}/lost", status=2)["error"]
    Path("latest.edge").symlink_to("kept.edge")
    build("--samples", "images", *IMAGES, output="latest.edge")
    assert Path("latest.edge").is_symlink()
    assert Path("kept.edge").read_bytes() == Path("m.edge").read_bytes()


def test_a_read_only_output_folder_is_named_before_any_work(build, tmp_path):
    (tmp_path / "locked").mkdir(0o555)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "access", lambda path, _: path.stat().st_mode & 0o200)  # Root too.
        error = build(model="absent.onnx", output="locked/m.edge", status=2)["error"]
    assert "read-only" in error


def test_options_in_another_case_or_with_units_mean_the_same(build):
    plain = ("--preprocess", "yolo", "--target", "rpi", "--max-drop", "2", "--min-snr", "30")
    typed = ("--preprocess", "YOLO", "--target", "RPI", "--max-drop", "2%", "--min-snr", "30dB")
    first = build("--samples", "images", "--shape", "x=1x3x8x6", *plain)
    assert build("--samples", "images", "--shape", "x = [1, 3, 8, 6]", *typed) == first


def test_an_input_may_have_any_name(build):
    model, name = onnx.load("m.onnx"), "/a/k=v:0"
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    onnx.save(model, "m.onnx")
    np.savez("s.npz", **{name: models.normal(4, 8, 6, 3)})
    [spec] = build("--samples", "s.npz", "--shape", f"{name}=1,3,8,6")["interface"]["inputs"]
    assert (spec["name"], spec["shape"]) == (name, [1, 3, 8, 6])


def test_a_missing_class_folder_does_not_shift_the_labels_unseen(build):
    whole = build("--samples", "images", *IMAGES)
    assert whole["variants"][0]["accuracy"]["measure"] == "accuracy_drop"
    shutil.rmtree("images/b")
    short = build("--samples", "images", *IMAGES)
    assert short["variants"][0]["accuracy"]["measure"] != "accuracy_drop"
    assert "2 sub-folders cannot number 3 classes" in short["notes"][-1]
