"""Checks what the user gave to build: an edge.toml, or one model with any side files."""

import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from host_tools.base.options import refuse_unknown
from host_tools.base.paths import PathLike
from host_tools.builder.options import (
    BuildOptions,
    check_build_options,
    given_options,
    input_files,
)
from host_tools.builder.release.release_file import FILE_NAME, is_release_path, read_release_file
from sdk.base.text import file_trouble
from sdk.bundle.blob import Blob
from sdk.bundle.blob_directory import BlobDirectory
from sdk.bundle.release import ONLY, check_side_files
from sdk.errors import InputError

# The options that a command may give to a whole release.
_SHARED_OPTIONS = ("name", "cache")


@dataclass(frozen=True)
class BuildSource:
    """The checked inputs of a build."""

    # None leaves it to the model's file.
    name: str | None
    # The model or the edge.toml.
    origin: object
    members: Mapping[str, tuple[Any, BuildOptions]]
    files: Mapping[str, Path]

    @property
    def inputs(self) -> tuple[object, ...]:
        """All that may name a file which the build reads."""
        read = (each for model, own in self.members.values() for each in (model, *input_files(own)))
        return (self.origin, *read, *self.files.values())

    def stage_files(self, folder: Path) -> dict[str, Blob]:
        """Copy the side files into `folder`, under their hashes."""
        staged = {}
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            for name, path in self.files.items():
                try:
                    # The copy is hashed, since the user's file may change meanwhile.
                    copy = shutil.copyfile(path, Path(scratch, "copy"))
                except OSError as cause:
                    raise InputError(file_trouble(cause, "copy the side file", path)) from cause
                staged[name] = BlobDirectory(folder).stage(copy)
        return staged


def read_source(
    model: object, options: BuildOptions, files: Sequence[PathLike], target: str
) -> BuildSource:
    """Check everything that can be checked before the slow build."""
    if isinstance(files, str | Path):
        raise InputError(f"Give the side files as a list, such as [{str(files)!r}].")
    if not is_release_path(model):
        check_build_options(options, target)
        is_folder = isinstance(model, str | Path) and os.path.isdir(model)  # noqa: PTH112
        if is_folder and any(Path(str(model)).glob("*.onnx")):
            raise InputError(
                f"The folder {model} has no {FILE_NAME}. Write one to ship its models as one "
                "release, or give one model's file."
            )
        members = {ONLY: (model, options)}
        return BuildSource(options.get("name"), model, members, _by_name([*map(Path, files)]))
    written = read_release_file(str(model))
    why, advice = f"{written.path} describes the release", f"Put it in {FILE_NAME}."
    refuse_unused(options, files, _SHARED_OPTIONS, why, advice)
    if "max_drop" in options:  # Even the default, since the file may allow more.
        raise InputError(f"{why}, so `max_drop` would be ignored. {advice}")
    check_build_options(options, target)
    written.check_options(target)
    shared: BuildOptions = {} if options.get("cache", True) else {"cache": False}
    members = {
        name: (each.model, {**each.options, **shared, "name": name})
        for name, each in written.members.items()
    }
    name = options.get("name") or written.name
    return BuildSource(name, written.path, members, _by_name(written.files))


def refuse_unused(
    options: BuildOptions, files: Sequence[PathLike], used: Sequence[str], why: str, advice: str
) -> None:
    """Refuse side files, and any build option that is given and not among `used`."""
    refuse_unknown(options, BuildOptions)
    for option in (*given_options(options), *(["files"] if files else [])):
        if option not in used:
            raise InputError(f"{why}, so `{option}` would be ignored. {advice}")


def _by_name(paths: Sequence[Path]) -> dict[str, Path]:
    """Name each side file as apps ask for it: by its own name, without its folder."""
    by_plain_name: dict[str, Path] = {}
    for path in paths:
        if not path.is_file():
            what = "is not a file. Give each by itself" if path.exists() else "does not exist"
            raise InputError(f"The side file {path} {what}.")
        # Some file systems ignore case.
        first = by_plain_name.setdefault(path.name.casefold(), path)
        if first.name != path.name or not first.samefile(path):
            raise InputError(
                f"The side files {first} and {path} have the same name, by which apps ask for "
                "them. Rename one."
            )
    files = {path.name: path for path in by_plain_name.values()}
    check_side_files({name: path.stat().st_size for name, path in files.items()})
    return files
