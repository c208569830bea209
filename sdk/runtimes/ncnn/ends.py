"""The original model's inputs and outputs, recorded in a converted .param file.

They go in a line after the last layer. ncnn reads only as many layers as the file announces.
"""

from __future__ import annotations

from pathlib import Path

import msgspec

from sdk.limits import MAX_MANIFEST_BYTES
from sdk.runtimes.ends import Ends, decode_ends

_MARK = b"# edgeship ends "


def append_ends(path: Path, ends: Ends) -> None:
    with path.open("ab") as file:
        file.write(_MARK + msgspec.json.encode(ends) + b"\n")


def read_ends(path: Path) -> Ends | None:
    """Return None for a file that `edge convert` did not write."""
    with path.open("rb") as file:
        while line := file.readline(MAX_MANIFEST_BYTES):
            if line.startswith(_MARK):
                return decode_ends(line[len(_MARK) :], path)
    return None
