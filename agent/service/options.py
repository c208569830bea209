"""The installer's options, which `edge-agent install` and the bare wheel share."""

import argparse
from pathlib import Path

INTERRUPTED_INSTALL = (
    "Unless the new agent had already started, the device has the agent that it had before. "
    "Run the same command again to finish."
)


def add_install_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", type=Path, metavar="FILE", required=True, help="From `edge device add -o`.")
    add("--python", metavar="PATH", help="The Python to run on, if not the system's.")
    add("--target", metavar="KIND", help="jetson, coral or rpi, if not what the board looks like.")
    add(
        "--package",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="A .whl or .deb to install too. May be repeated.",
    )
    # For a host that is there to be told which key the device has.
    add("--keep-key", action="store_true", help=argparse.SUPPRESS)
