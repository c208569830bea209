"""Lets a command that reads a model's file take a deployed name or version in its place."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from sdk.base.progress import Progress
from sdk.bundle.manifest import short
from sdk.bundle.release import Release
from sdk.errors import InputError, LinkError, ModelNotFoundError
from sdk.runtimes.model_formats import MODEL_SUFFIXES

_NAME = r"[A-Za-z0-9][\w.-]*"
_DEPLOYED = re.compile(rf"({_NAME})(?:/({_NAME}))?(@\w*)?(?::([\w-]+))?", re.ASCII)


class DeployedName(NamedTuple):
    """NAME[/MEMBER][@VERSION][:VARIANT], or a version's first digits in the place of NAME."""

    text: str
    # NAME, NAME@VERSION or VERSION.
    version: str
    member: str
    variant: str | None


class DeployedBundle(NamedTuple):
    path: Path
    model: str
    release: Release

    @property
    def label(self) -> str:
        return f"{self.model}@{short(self.release.version)}"


def deployed_name(model: object) -> DeployedName | None:
    """Return the parts of a name, or None for anything else. A file that exists comes first."""
    found = _DEPLOYED.fullmatch(model) if isinstance(model, str) else None
    if found is None or Path(found[0]).is_file():
        return None
    name, member, version, variant = found.groups()
    if (member or name).lower().endswith((*MODEL_SUFFIXES, ".toml")):
        return None
    return DeployedName(found[0], name + (version or ""), member or "", variant)


@contextmanager
def deployed_bundle(name: DeployedName, progress: Progress) -> Iterator[DeployedBundle]:
    """Yield the version as a temporary bundle."""
    # A file needs no network code.
    from host_tools.fleet.home import NoFleetError
    from host_tools.retention.finding import find_version

    try:
        found = find_version(name.version, progress)
    except (ModelNotFoundError, NoFleetError, LinkError) as cause:
        if "@" in name.text:
            raise
        # It may just as well have been meant as a path.
        why = "" if isinstance(cause, NoFleetError) else f" {cause}"
        kind = LinkError if isinstance(cause, LinkError) else InputError
        raise kind(f"{_why_no_file(name.text)}{why}") from cause
    with TemporaryDirectory(prefix="edgeship-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, f"{found.model}.edge")
        found.write_bundle(path)
        yield DeployedBundle(path, found.model, found.release)


def _why_no_file(text: str) -> str:
    from host_tools.builder.release.release_file import is_release_path

    if is_release_path(text):
        return f"'{text}' is a release that is not built yet. Give its bundle from `edge build`."
    if Path(text).is_dir():
        return f"'{text}' is a folder. Give the model file in it."
    return f"The file '{text}' does not exist. Check the path."
