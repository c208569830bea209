"""Pairs a model's file with the second file that holds its weights."""

from __future__ import annotations

import re
from pathlib import Path

_WEIGHTS_LINE = b"\n# edgeship weights %s\n"
_WEIGHTS_HASH = re.compile(_WEIGHTS_LINE % rb"([0-9a-f]{64})" + rb"\Z")
_TAIL_BYTES = 128


def find_weights(path: Path, suffix: str) -> Path:
    """Return the file that a stored file's `weights_line` names, or else the one with `suffix`."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        named = _WEIGHTS_HASH.search(file.read())
    return path.with_name(named[1].decode()) if named else path.with_suffix(suffix)


def weights_line(sha256: str) -> bytes:
    """The last line of a stored file whose weights are in a second file.

    Stored files are named by their hashes, so no suffix can pair them. With this line, the first
    file's hash also changes with the weights, as every cache that is keyed by it needs.
    """
    return _WEIGHTS_LINE % sha256.encode()
