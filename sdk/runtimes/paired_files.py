"""Pairs a model's file with the second file that holds its weights."""

from __future__ import annotations

import re
from pathlib import Path

from sdk.base.files import sha256_of_file
from sdk.errors import InferenceError

_WEIGHTS_LINE = b"\n# edgeship weights %s\n"
_WEIGHTS_HASH = re.compile(_WEIGHTS_LINE % rb"([0-9a-f]{64})" + rb"\Z")
_TAIL_BYTES = 128


def find_weights(path: Path, suffix: str) -> Path:
    """Return the file that a stored file's `weights_line` names, or else the one with `suffix`.

    Stored files have no suffix, and the store checks their hashes. Others are checked here.
    """
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        named = _WEIGHTS_HASH.search(file.read())
    if named and not path.suffix:
        return path.with_name(named[1].decode())
    weights = path.with_suffix(suffix)
    if named and weights.is_file() and sha256_of_file(weights) != named[1].decode():
        raise InferenceError(f"{weights.name} is damaged, or belongs to another model.")
    return weights


def weights_line(sha256: str) -> bytes:
    """The last line of a stored or converted file whose weights are in a second file.

    Stored files are named by their hashes, so no suffix can pair them. With this line, the first
    file's hash also changes with the weights, as every cache that is keyed by it needs.
    """
    return _WEIGHTS_LINE % sha256.encode()
