"""Engines on disk. One fits only the model, precision, TensorRT and GPU that it was built for.

The agent writes; apps read, as other users and perhaps from a read-only mount. A file is its
content and a checksum, with no format number: another layout needs another name than "tensorrt-".
"""

from __future__ import annotations

import zlib
from contextlib import suppress
from pathlib import Path
from typing import Iterator

from sdk.base.files import replacing
from sdk.errors import InferenceError, UnavailableError
from sdk.limits import MIB
from sdk.runtimes.compile_cache import digest, model_key, shapes_key
from sdk.runtimes.runner import RunnerConfig

_MAX_TIMINGS_BYTES = 64 * MIB


class EngineCache:
    def __init__(self, folder: Path, config: RunnerConfig, platform: str) -> None:
        self._folder = folder
        self._may_compile = config.may_compile
        self._platform = f"tensorrt-{digest(platform)}"
        self._model = f"{self._platform}-{model_key(config)}"
        self._engine = folder / f"{self._model}-{shapes_key(config)}.engine"
        self._timings = folder / f"{self._platform}.timings"

    def engines(self) -> Iterator[memoryview]:
        """The intact engines that may serve, best first."""
        paths = [self._engine]
        if not self._may_compile:  # One built for other shapes is better than none.
            paths += sorted(set(self._folder.glob(f"{self._model}-*.engine")) - {self._engine})
        for path in paths:
            if (data := _read_checked(path)) is not None:
                yield data

    def timings(self) -> bytes:
        """Return this model's kernel timings, or else the newest, which suit a fine-tune."""
        found = []
        for path in {self._timings, *self._folder.parent.glob(f"*/{self._timings.name}")}:
            with suppress(OSError):
                status = path.stat()
                ours = status.st_uid == self._folder.stat().st_uid
                if ours and status.st_size <= _MAX_TIMINGS_BYTES:
                    found.append((path == self._timings, status.st_mtime, path))
        return bytes(_read_checked(max(found)[2]) or b"") if found else b""

    def save(self, engine: memoryview, timings: bytes) -> None:
        try:
            for path in self._folder.glob("tensorrt-*"):
                if not path.name.startswith(self._platform):
                    path.unlink(missing_ok=True)
            _write_checked(self._engine, engine)
            _write_checked(self._timings, memoryview(timings))
        except OSError as cause:
            raise InferenceError(f"The engine cannot be saved: {cause}.") from cause


def not_built(what: str) -> UnavailableError:
    return UnavailableError(
        f"No engine of this model has been built for {what}, or it is damaged, and an app never "
        "starts a build. The agent builds one when it races the model: deploy it again."
    )


def _checksum(data: memoryview) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")


def _write_checked(path: Path, data: memoryview) -> None:
    with replacing(path) as file:
        file.write(data)
        file.write(_checksum(data))
    path.chmod(0o644)


def _read_checked(path: Path) -> memoryview | None:
    """Read a file, or return None if it is missing or damaged, which TensorRT may not notice."""
    try:
        data = memoryview(path.read_bytes())
    except OSError:
        return None
    return data[:-4] if len(data) > 4 and _checksum(data[:-4]) == data[-4:] else None
