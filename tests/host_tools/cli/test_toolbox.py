import json

import numpy as np
import onnx
import pytest
from PIL import Image
from typer.testing import CliRunner

from host_tools.cli.app import app
from host_tools.toolbox.simplifying import simplify
from sdk.errors import InputError
from tests.host_tools.graph.models import chain, model
from tests.tools import edge


@pytest.fixture(autouse=True)
def model_in_working_folder(tmp_path, monkeypatch):
    proto = chain()
    proto.graph.node[1].name = "[red]relu\x1b"
    onnx.save(proto, tmp_path / "m.onnx")
    monkeypatch.chdir(tmp_path)


def printed(line):
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize(
    ("line", "text", "field"),
    [
        ("inspect m.onnx --nodes --target jetson", "[red]relu   Relu", "totals"),
        (
            "simplify m.onnx --shape x=2x64 --skip fuse-pad -o {}",
            "y: float32 (2, 64)",
            "by_operator",
        ),
        ("simplify --list-passes", "fuse-batchnorm", "passes"),
        ("extract m.onnx --input b --output d -o {}", "Kept 2 of 6", "operators_after"),
        ("split m.onnx --max-size 20kB --output {}", "part-3.onnx", "parts"),
        (
            "edit m.onnx --remove-node squash --batch 4 --rename y=z --output {}",
            "z: float32 (4,",
            "removed",
        ),
    ],
)
def test_command_prints_text_and_json(line, text, field):
    assert text in printed(line.format("first"))
    assert json.loads(printed(line.format("second") + " --json"))[field]


def test_simplify_compares_on_the_samples_given(tmp_path):
    np.save("rows.npy", np.ones((100, 64), "f"))
    onnx.save(model("g (float[1,3,8,8] x) => (float[1,3,8,8] y) { y = Relu(x) }"), "image.onnx")
    (tmp_path / "photos").mkdir()
    Image.new("RGB", (20, 10)).save("photos/dark.png")
    for given, count in [
        ("m.onnx --samples rows.npy", 64),
        ("image.onnx --samples photos --preprocess yolo", 1),
    ]:
        result = json.loads(printed(f"simplify {given} --output out.onnx --json"))
        assert result["check"]["samples"] == count


@pytest.mark.parametrize(
    ("output", "options", "said"),
    [
        ("m.onnx", {"samples": {"x": np.ones((2, 64), "f")}}, "would change the input"),
        ("out.onnx", {"samples": {"z": np.ones((2, 64), "f")}}, "no array for the input"),
        ("out.onnx", {"samples": "rows.npy", "check": False}, "no effect"),
        ("out.onnx", {"preprocess": "yolo"}, "no images"),
        ("out.onnx", {"max_drop": 2}, "no option 'max_drop'"),
    ],
)
def test_simplify_refuses_samples_that_it_cannot_use(output, options, said):
    with pytest.raises(InputError, match=said):
        simplify("m.onnx", output, **options)


def test_bad_input_exits_2_with_the_nearest_name():
    result = edge("extract", "m.onnx", "--output", "secnd", "-o", "out.onnx", status=2)
    assert "Did you mean 'second'" in result.stderr


@pytest.mark.full
def test_simplify_gives_the_same_bytes_in_every_process(tmp_path, monkeypatch):
    from benchmarks.models.graphs import inpainting_graph

    inpainting_graph(tmp_path / "in.onnx", 200)
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        edge("simplify", "in.onnx", "--shape", "image=1x3x8x8", "-o", seed)
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes()
