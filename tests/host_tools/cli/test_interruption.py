"""What commands say after Ctrl-C. tests/system has those that have reached devices."""

import json

import typer

from host_tools.cli.app import app, run
from host_tools.cli.interruption import AFTERMATH
from tests.tools import ROOT


def test_every_command_knows_what_it_leaves():
    names = set()
    for name, command in typer.main.get_command(app).commands.items():
        inner = getattr(command, "commands", {})
        names.update(f"{name} {each}" for each in inner)
        if not inner or command.invoke_without_command:
            names.add(name)
    assert names == set(AFTERMATH)


def test_an_interrupted_build_says_that_no_device_was_reached(monkeypatch, capsys):
    def press_ctrl_c(console, text, style=None):
        monkeypatch.undo()
        raise KeyboardInterrupt

    with monkeypatch.context() as monkeypatch:
        monkeypatch.setattr("host_tools.cli.output.PlainConsole.line_of", press_ctrl_c)
        assert run(["deploy", str(ROOT / "examples/fashion.onnx"), "--json"]) == 130
    printed = capsys.readouterr()
    said = "Interrupted. It had given no device anything new to do."
    assert (printed.err.strip(), json.loads(printed.out)) == (said, {"error": said})
