import subprocess

from sdk.children import python_command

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
