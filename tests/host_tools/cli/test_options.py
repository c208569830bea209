"""Options as people type them, through the real commands."""

import io
import json
from pathlib import Path

import onnx
import pytest

from host_tools.cli.app import run
from host_tools.cli.logins import broker_password, sudo_password
from sdk.errors import InputError


@pytest.mark.parametrize("name", ["input:0", "/a/b", "k=v"])
def test_an_input_may_have_any_name_or_go_without(name, tmp_path, capsys):
    def inputs(*arguments):
        assert run([*map(str, arguments), "--json"]) == 0
        specs = json.loads(capsys.readouterr().out)["inputs"]
        return {spec["name"]: spec["shape"] for spec in specs}

    path = tmp_path / "m.onnx"
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[N,W] x) => (float[N,W] y) {y = Relu(x)}'
    )
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    onnx.save(model, path)
    for shape in ("2x3", "[2, 3]", f"{name}=2,3"):
        assert inputs("inspect", path, "--shape", shape, "--target", "Jetson") == {name: [2, 3]}
    assert [*inputs("edit", path, "--rename", f"{name}=z", "-o", tmp_path / "e.onnx")] == ["z"]


def test_both_passwords_come_from_a_file_or_from_standard_input(tmp_path, monkeypatch):
    (tmp_path / "secret").write_bytes("\ufeffin a file\r\n".encode())
    monkeypatch.setattr("sys.stdin", io.StringIO("first\nsecond \r\n"))
    standard_input = Path("-")
    assert sudo_password(None) is None
    assert sudo_password(tmp_path / "secret")("prompt") == "in a file"
    assert broker_password("me", standard_input) == "first"
    assert sudo_password(standard_input)("prompt") == "second "
    with pytest.raises(InputError, match="--sudo-password-file - holds no password"):
        sudo_password(standard_input)
