"""Starts `edge`. Devices have this module too, so it must load on Python 3.8."""

import importlib.util
import io
import signal
import sys

from host_tools.base.extras import install_command


def main() -> int:
    if sys.version_info < (3, 11) or not importlib.util.find_spec("typer"):
        print(
            "Error: `edge` runs on the host, with Python 3.11 or later: "
            f"{install_command('tflite')}. On a device, use `edge-agent`.",
            file=sys.stderr,
        )
        return 2
    try:
        from host_tools.cli.app import run
    except KeyboardInterrupt:
        print("Interrupted. Nothing was changed.", file=sys.stderr)
        return 130
    if isinstance(sys.stdout, io.TextIOWrapper):  # The output's encoding may lack a character.
        sys.stdout.reconfigure(errors="backslashreplace")
    # SIGTERM gets the same cleanup as Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    return run(sys.argv[1:])
