import json

import onnx
import pytest
from typer.testing import CliRunner

from host_tools.cli.app import app
from tests.host_tools.graph.models import chain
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
        ("inspect m.onnx --nodes --target rpi", "[red]relu   Relu", "totals"),
        (
            "simplify m.onnx --shape x=2x64 --skip fuse-pad -o {}",
            "y: float32 (2, 64)",
            "by_operator",
        ),
        ("simplify --list-passes", "fuse-batchnorm", "passes"),
        ("extract m.onnx --input b --output d -o {}", "Kept 2 of 6", "operators_after"),
        ("split m.onnx --max-size 20kB -o {}", "part-3.onnx", "parts"),
        (
            "edit m.onnx --remove-node squash --batch 4 --rename y=z -o {}",
            "z: float32 (4,",
            "removed",
        ),
    ],
)
def test_command_prints_text_and_json(line, text, field):
    assert text in printed(line.format("first"))
    assert json.loads(printed(line.format("second") + " --json"))[field]


def test_bad_input_exits_2_with_the_nearest_name():
    result = edge("extract", "m.onnx", "--output", "secnd", "-o", "out.onnx", status=2)
    assert "Did you mean 'second'" in result.stderr


@pytest.mark.full
def test_simplify_gives_the_same_bytes_in_every_process(tmp_path, monkeypatch):
    from benchmarks.toolbox_graphs import inpainting_graph

    inpainting_graph(tmp_path / "in.onnx", 200)
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        edge("simplify", "in.onnx", "--shape", "image=1x3x8x8", "-o", seed)
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes()
