"""What a runtime compiles from a model file, kept on the device so that the next load is quick.

Each file has a cache folder, which is deleted with it. The agent writes there; apps only read,
perhaps from a read-only mount. `CompileCache` holds a graph that is optimised for the processor.
The TensorRT backends lay out their engines themselves, with the keys that are made here.

A change to a key makes every device compile again, which takes up to half an hour for an engine.
"""

from __future__ import annotations

import functools
import hashlib
import logging
import os
import platform
import re
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Callable, Dict, Iterator, TypeVar

import msgspec

from sdk.base.files import sha256_of_file, sync_folder, write_atomically
from sdk.base.formats import decode_versioned, is_digest
from sdk.base.text import one_line
from sdk.bundle.blob import Blob
from sdk.errors import BundleError, InferenceError
from sdk.hardware.sysfs import read_text
from sdk.limits import KIB
from sdk.runtimes.runner import RunnerConfig

log = logging.getLogger("edgeship")
T = TypeVar("T")

CACHE_FORMAT = 1
_RECEIPT, _GRAPH = "receipt.json", "graph"


class _Receipt(msgspec.Struct, kw_only=True):
    format: int = CACHE_FORMAT
    runtime_version: str
    processor: str
    files: Dict[str, Blob]


class CompileCache:
    """An optimised graph, which fits one version of the runtime and one kind of processor."""

    def __init__(
        self, config: RunnerConfig, runtime_version: str, for_shapes: bool = False
    ) -> None:
        name = f"kept-{config.runtime}-{config.precision}"
        name += f"-{shapes_key(config)}" if for_shapes else ""
        self._folder = Path(config.cache, name) if config.cache else None
        self._config, self._version = config, runtime_version
        # Why `read` passed over a graph that is there.
        self.problem: str | None = None

    @property
    def is_wanted(self) -> bool:
        return self._folder is not None and self._config.cached_graph == "write"

    def read(self, load: Callable[[Path], T]) -> T | None:
        """Return the result of `load` on the cached graph, or None if there is no usable one."""
        if self._folder is None or self._config.cached_graph != "read":
            return None
        try:
            receipt = _read_receipt(self._folder)
            if receipt is None:
                return None
            if receipt.runtime_version != self._version:
                why = (
                    f"is for {self._config.runtime} {receipt.runtime_version}, not {self._version}"
                )
            elif receipt.processor != processor():
                why = "is for another processor"
            elif not _is_whole(self._folder, receipt):
                why = "is damaged"
            else:
                return load(self._folder / _GRAPH)
        except Exception as cause:  # The runtimes' errors share no base class.
            why = f"does not load ({one_line(cause)})"
        self.problem = f"Its optimised graph {why}, so it started slowly, from the plain file."
        log.warning("%s: %s", self._folder, self.problem)
        return None

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield the path for the graph. Files that are put beside it are kept too."""
        assert self._folder is not None
        draft = self._folder.with_name(f"{self._folder.name}.draft")
        shutil.rmtree(draft, ignore_errors=True)
        try:
            prepare_folder(draft)
            yield draft / _GRAPH
            files = {path.name: Blob.of_file(path) for path in draft.iterdir()}
            receipt = _Receipt(runtime_version=self._version, processor=processor(), files=files)
            write_receipt(draft / _RECEIPT, receipt)
            shutil.rmtree(self._folder, ignore_errors=True)
            draft.rename(self._folder)
            sync_folder(self._folder.parent)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def graph_folders(cache: Path, runtime: str) -> list[Path]:
    return sorted(cache.glob(f"kept-{runtime}-*"))


def discard(cache: Path, runtime: str) -> None:
    for folder in graph_folders(cache, runtime):
        shutil.rmtree(folder, ignore_errors=True)


def is_damaged(cache: Path, runtime: str) -> bool:
    try:
        receipts = {folder: _read_receipt(folder) for folder in graph_folders(cache, runtime)}
    except (BundleError, OSError):
        return True
    return not all(receipt and _is_whole(folder, receipt) for folder, receipt in receipts.items())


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


def write_receipt(path: Path, receipt: msgspec.Struct) -> None:
    """Mark the files beside `path` as a finished build, and let apps read them."""
    for each in path.parent.iterdir():  # A runtime flushes nothing that it writes.
        with each.open("rb+") as file:
            os.fsync(file.fileno())
    write_atomically(path, msgspec.json.encode(receipt))
    for each in path.parent.iterdir():
        each.chmod(0o644)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def model_key(config: RunnerConfig) -> str:
    path = Path(config.path)
    # A store names each file by its hash already.
    content = path.name if is_digest(path.name) else sha256_of_file(path)
    return f"{content[:16]}-{config.precision}"


def shapes_key(config: RunnerConfig) -> str:
    examples = config.example_shapes
    return digest(
        repr([(name, sorted(set(map(tuple, examples[name])))) for name in sorted(examples)])
    )


@functools.lru_cache(maxsize=None)
def processor() -> str:
    """A hash of its instruction sets, which decide how a runtime lays a graph out."""
    found = re.search(r"^(flags|Features)\s*:.*", read_text(Path("/proc/cpuinfo"), 16 * KIB), re.M)
    return digest(f"{platform.machine()} {found[0] if found else platform.processor()}")


def _read_receipt(folder: Path) -> _Receipt | None:
    try:
        data = (folder / _RECEIPT).read_bytes()
    except FileNotFoundError:
        return None
    return decode_versioned(data, _Receipt, CACHE_FORMAT, "Its receipt", BundleError)


def _is_whole(folder: Path, receipt: _Receipt) -> bool:
    with suppress(OSError):
        return _GRAPH in receipt.files and all(
            Blob.of_file(folder / name) == blob for name, blob in receipt.files.items()
        )
    return False
