"""What commands say after Ctrl-C. tests/system has those that have reached devices."""

import json

import pytest
import typer

import host_tools
from host_tools.cli.app import app, run
from host_tools.cli.interruption import REPEAT
from tests.tools import ROOT


def test_every_command_knows_what_it_leaves():
    def commands(group):
        for command in group.commands.values():
            if not hasattr(command, "commands") or command.invoke_without_command:
                yield command
            if hasattr(command, "commands"):
                yield from commands(command)

    found = list(commands(typer.main.get_command(app)))
    assert len(found) > 25
    assert [each.name for each in found if not hasattr(each.callback, "aftermath")] == []


@pytest.mark.parametrize(
    ("arguments", "function", "said"),
    [
        ("rollback m", "rollback", "Interrupted. A note."),
        (
            "key revoke k",
            "revoke_key",
            f"Interrupted. A note. Devices may still accept the key. {REPEAT}",
        ),
    ],
)
def test_a_note_from_the_function_comes_first(arguments, function, said, monkeypatch, capsys):
    def press_ctrl_c(*_, **__):
        interrupt = KeyboardInterrupt()
        interrupt.add_note("A note.")
        raise interrupt

    monkeypatch.setitem(vars(host_tools), function, press_ctrl_c)
    assert run(arguments.split()) == 130
    assert capsys.readouterr().err.strip() == said


def test_an_interrupted_build_says_that_no_device_was_reached(monkeypatch, capsys):
    def press_ctrl_c(console, text, style=None):
        monkeypatch.undo()
        raise KeyboardInterrupt

    with monkeypatch.context() as monkeypatch:
        monkeypatch.setattr("host_tools.cli.output.PlainConsole.line_of", press_ctrl_c)
        assert run(["deploy", str(ROOT / "examples/fashion.onnx"), "--json"]) == 130
    printed = capsys.readouterr()
    said = "Interrupted. The command had sent nothing new to any device."
    assert (printed.err.strip(), json.loads(printed.out)) == (said, {"error": said})
