"""Entry point of `edge`. Devices have it too, so it must load on their Python."""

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
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name may be beyond the output's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Being terminated cleans up just as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    return run(sys.argv[1:])
