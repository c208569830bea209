"""The installer's options, which `edge-agent install` and the bare wheel share."""

import argparse
from pathlib import Path


def add_install_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--python", metavar="PATH", help="the Python to run on, if not the system's")
    add("--target", help="jetson, coral or rpi, if not what the board looks like")
    add(
        "--package",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="a .whl or .deb to install too; repeat for several",
    )
    # For a host that is there to be told which key the device has.
    add("--keep-key", action="store_true", help=argparse.SUPPRESS)
