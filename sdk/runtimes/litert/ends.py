"""The original model's inputs and outputs, recorded in a converted TFLite file.

They go in a zip after the flatbuffer, where TFLite keeps label files too. Runtimes never read it.
"""

from __future__ import annotations

import io
import zipfile
import zlib
from pathlib import Path
from typing import Tuple

import msgspec
from msgspec import Struct

from sdk.base.formats import decode_versioned
from sdk.bundle.manifest import Binding
from sdk.errors import InputError
from sdk.interface import TensorSpec
from sdk.limits import MAX_MANIFEST_BYTES
from sdk.runtimes.runner import RunnerConfig

_MEMBER = "edgeship.json"


class Ends(Struct, frozen=True):
    inputs: Tuple[TensorSpec, ...]
    outputs: Tuple[TensorSpec, ...]
    # As in a bundle's `Golden`.
    judged: Tuple[TensorSpec, ...]
    input_bindings: Tuple[Binding, ...]
    output_bindings: Tuple[Binding, ...]
    format: int = 1


def append_ends(path: Path, ends: Ends) -> None:
    # Not zipfile's own appending, which overwrites whatever follows a zip inside the model.
    record = io.BytesIO()
    with zipfile.ZipFile(record, "w") as archive:
        # A bare ZipInfo has a fixed date.
        archive.writestr(zipfile.ZipInfo(_MEMBER), msgspec.json.encode(ends))
    with path.open("ab") as file:
        file.write(record.getvalue())


def read_ends(path: Path) -> Ends | None:
    """None for a file that `edge convert` did not write."""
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
    return decode_versioned(data, Ends, 1, f"The record of tensors in {path}", InputError)


def with_original_ends(launch: RunnerConfig) -> RunnerConfig:
    """`launch`, showing the original's names, layout and types if its file records them."""
    ends = read_ends(Path(launch.path))
    if ends is None:
        return launch
    return msgspec.structs.replace(
        launch,
        inputs=ends.inputs,
        outputs=ends.outputs,
        input_bindings=ends.input_bindings,
        output_bindings=ends.output_bindings,
    )
