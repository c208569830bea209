"""The folder for what a runtime compiles from one model file, and the names of things in it."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

from sdk.base.files import sha256_of_file
from sdk.base.formats import is_digest
from sdk.errors import InferenceError
from sdk.runtimes.runner import RunnerConfig


def prepare_folder(folder: Path) -> None:
    """Fail before a build of many minutes, not after it."""
    try:
        for level in (*reversed(folder.parents), folder):
            if not level.exists():
                level.mkdir(exist_ok=True)
                level.chmod(0o755)  # Whatever the service's umask.
    except OSError as cause:
        raise InferenceError(f"There is no place for the engine: {cause}.") from cause
    if not os.access(folder, os.W_OK):
        raise InferenceError(f"There is no place for the engine: {folder} is read-only.")


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def model_key(launch: RunnerConfig) -> str:
    path = Path(launch.path)
    # A store names each file by its hash already.
    content = path.name if is_digest(path.name) else sha256_of_file(path)
    return f"{content[:16]}-{launch.precision}"


def shapes_key(launch: RunnerConfig) -> str:
    examples = launch.example_shapes
    return digest(
        repr([(name, sorted(set(map(tuple, examples[name])))) for name in sorted(examples)])
    )
