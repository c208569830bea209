"""Reuses the results of earlier build steps, keyed by the content of their inputs."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec
import numpy as np

from host_tools.base.paths import user_cache
from host_tools.cache.folder import CacheFolder
from host_tools.cache.toolchain import toolchain_digest
from sdk.base.progress import Progress, ignore_progress
from sdk.bundle.blob import Blob
from sdk.bundle.tensor_file import TensorFile

T = TypeVar("T")


class Cache:
    """Caches build steps. Without a folder it runs them all. Its I/O errors fail no build."""

    def __init__(
        self, progress: Progress = ignore_progress, folder: CacheFolder | None = None
    ) -> None:
        self._progress, self._folder = progress, folder
        self._toolchain = toolchain_digest() if folder else None
        self._blobs: dict[tuple[Path, int, int], Blob] = {}

    @classmethod
    def of_user(cls, progress: Progress) -> Self:
        cache = cls(progress, CacheFolder(user_cache() / "steps"))
        if cache._toolchain is None:
            progress("The cache is not used: edgeship or a library has changed since this started")
        return cache

    def step(
        self,
        work: Callable[[], T],
        kind: Any,
        *,
        given: object,
        into: Path,
        title: str = "",
        cacheable: Callable[[T], bool] = lambda _: True,
    ) -> T:
        """Return the result of `work`, from the cache if it has run before with the same `given`.

        `given` holds all that the work depends on, and a path in it stands for the file's content.
        If it is None, the work always runs. The result, of type `kind`, may name files in the
        folder `into`. It is stored only if `cacheable` accepts it, and a failure is never stored.
        """
        folder = self._folder if self._toolchain and given is not None else None
        try:
            key = self._key(given) if folder else ""
        except OSError:  # Let the work itself report what is wrong with the file.
            folder, key = None, ""
        record = folder.take(key, into) if folder else None
        if title:
            self._progress(f"{title}: reused from an earlier build" if record else title)
        if record is not None:
            for name, blob in record.files.items():
                self._blobs[_stamp(into / name)] = blob
            reused: T = _decode(record.result, kind, into)
            return reused
        result = work()
        if folder and cacheable(result) and toolchain_digest() == self._toolchain:
            try:
                folder.put(key, *self._record(result))
            except OSError as cause:
                self._progress(f"Not kept in the cache, {folder.path}: {cause.strerror or cause}")
        return result

    def _key(self, given: object) -> str:
        def content(value: object) -> object:
            if isinstance(value, Path):
                return [self._blob(path) for path in _with_weights(value)]
            if isinstance(value, np.ndarray | np.generic):
                return str(value.dtype), value.shape, repr(value.tolist())
            return _plain(value)

        encoded = msgspec.msgpack.encode((self._toolchain, given), enc_hook=content)
        return hashlib.sha256(encoded).hexdigest()

    def _record(self, result: object) -> tuple[bytes, dict[Path, Blob]]:
        files: dict[Path, Blob] = {}

        def name(value: object) -> object:
            if isinstance(value, Path):
                files.update({path: self._blob(path) for path in _with_weights(value)})
                return value.name
            return _plain(value)

        return msgspec.json.encode(result, enc_hook=name), files

    def _blob(self, path: Path) -> Blob:
        stamp = _stamp(path)
        if stamp not in self._blobs:
            self._blobs[stamp] = Blob.of_file(path)
        return self._blobs[stamp]


def _decode(result: msgspec.Raw, kind: Any, folder: Path) -> Any:
    def decode_path(wanted: type, value: Any) -> object:
        if wanted is TensorFile:
            return TensorFile(folder / value[0], value[1])
        return folder / value

    return msgspec.json.decode(result, type=kind, dec_hook=decode_path)


def _plain(value: object) -> object:
    if isinstance(value, TensorFile):
        return value.path, value.offsets
    raise NotImplementedError(f"the cache cannot tell what a {type(value).__name__} holds")


def _with_weights(path: Path) -> list[Path]:
    """Return `path`, and the file of external weights that a large ONNX model has beside it."""
    weights = path.with_name(f"{path.name}.data")
    return [path, weights] if weights.exists() else [path]


def _stamp(path: Path) -> tuple[Path, int, int]:
    status = path.stat()
    return path, status.st_size, status.st_mtime_ns
