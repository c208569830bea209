import subprocess

from host_tools.cli.app import run
from sdk.base.process import python_command
from tests.commands import all_commands, flags

HEAVY = {
    *("numpy", "onnx", "onnx_ir", "onnxruntime", "openvino", "torch", "ai_edge_litert", "PIL"),
    *("matplotlib", "cryptography", "paho", "amqtt", "zstandard", "boto3", "psutil"),
    *("asyncio", "ssl", "sqlite3", "agent"),
}


def test_help_loads_nothing_heavy_and_lists_whole_summaries_in_the_order_of_use():
    python, *rest = python_command("host_tools.cli.main", "--help")
    done = subprocess.run([python, "-X", "importtime", *rest], capture_output=True, text=True)
    modules = (line.rpartition("|")[2].strip() for line in done.stderr.splitlines())
    loaded = {module.partition(".")[0] for module in modules}
    assert "typer" in loaded and not loaded & HEAVY
    commands = done.stdout.partition("Commands:")[2]
    assert commands.split()[0] == "deploy" and "..." not in commands


def test_a_flag_takes_the_same_kind_of_value_in_every_command():
    values = {}
    for command in all_commands():
        for typed, _ in command.options:
            values.setdefault(flags(typed)[-1], set()).add(typed.rpartition(" ")[2])
    # `edge edit --batch` may be a name, and `edge extract --output` is a tensor.
    # `edge convert` goes `--to` a format, and `edge rollback` to a version.
    mixed = {flag for flag, kinds in values.items() if len(kinds) > 1}
    assert mixed == {"--batch", "--output", "--to"}
    assert [flag for flag, kinds in values.items() if "<" in "".join(kinds)] == []


def test_a_group_alone_lists_its_commands(capsys):
    assert run(["device"]) == 2
    said = capsys.readouterr().err
    assert said.startswith("Usage: edge device") and "approve" in said
    assert run(["device", "add", "-h"]) == 0
