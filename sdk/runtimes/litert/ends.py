"""The original model's inputs and outputs, recorded in a converted TFLite file.

They go in a zip after the flatbuffer, where TFLite keeps label files too. Runtimes never read it.
"""

from __future__ import annotations

import io
import zipfile
import zlib
from pathlib import Path

import msgspec

from sdk.errors import InputError
from sdk.limits import MAX_MANIFEST_BYTES
from sdk.runtimes.ends import Ends, decode_ends

_MEMBER = "edgeship.json"


def append_ends(path: Path, ends: Ends) -> None:
    # Not zipfile's own appending, which overwrites whatever follows a zip inside the model.
    record = io.BytesIO()
    with zipfile.ZipFile(record, "w") as archive:
        # A bare ZipInfo has a fixed date.
        archive.writestr(zipfile.ZipInfo(_MEMBER), msgspec.json.encode(ends))
    with path.open("ab") as file:
        file.write(record.getvalue())


def read_ends(path: Path) -> Ends | None:
    """Return the recorded inputs and outputs, or None if `edge convert` did not write the file."""
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return None
    with archive:
        if _MEMBER not in archive.namelist():
            return None
        try:
            with archive.open(_MEMBER) as file:
                data = file.read(MAX_MANIFEST_BYTES)
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError) as cause:
            raise InputError(f"{path} is damaged: {cause}. Copy it again.") from cause
    return decode_ends(data, path)
