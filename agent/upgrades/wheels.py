"""Unpacks an upgrade's wheels into one folder, and checks later that it holds just their files.

Nothing in a wheel is run, and no link is made.
"""

from __future__ import annotations

import os
import re
import shutil
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Callable, Dict, Iterator, NamedTuple

from agent.upgrades.record import UpgradeFolder
from sdk.base.files import sync_folder
from sdk.base.text import format_limit
from sdk.base.zips import ZIP_DAMAGE, open_member, open_zip
from sdk.errors import BundleError
from sdk.limits import MAX_UPGRADE_BYTES, MIB
from sdk.protocol.upgrades import Upgrade

_DATA = re.compile(r"[^/]+\.data/(?:(purelib|platlib)/)?")
_BYTECODE = "__pycache__"


class Member(NamedTuple):
    size: int
    open: Callable[[], IO[bytes]]


Members = Dict[str, Member]


@contextmanager
def opened(folder: UpgradeFolder, upgrade: Upgrade) -> Iterator[Members]:
    """Verify the wheels, and yield their files by the path at which each is installed."""
    members: Members = {}
    try:
        with ExitStack() as stack:
            for name, blob in sorted(upgrade.wheels.items()):
                if not blob.is_at(folder.wheels / blob.sha256):
                    raise BundleError(f"{name} is damaged or missing")
                wheel = stack.enter_context(open_zip(folder.wheels / blob.sha256))
                for each in wheel.infolist():
                    if path := _installed_path(each.filename, name):
                        reader = partial(open_member, wheel, each.filename)
                        members[path] = Member(each.file_size, reader)
            if sum(each.size for each in members.values()) > MAX_UPGRADE_BYTES:
                raise BundleError(f"its wheels unpack to over {format_limit(MAX_UPGRADE_BYTES)}")
            # Without these, Python would quietly import the packages that lie underneath.
            if not {"agent/__init__.py", "sdk/__init__.py"} <= set(members):
                raise BundleError("its wheel of edgeship holds no agent")
            yield members
    except ZIP_DAMAGE as cause:
        raise BundleError(f"a wheel cannot be read: {cause}") from cause


def unpack(members: Members, site: Path, check: Callable[[], None]) -> None:
    """Make `site` appear whole, in one rename."""
    temporary = site.with_suffix(".tmp")
    for stale in (temporary, site):
        shutil.rmtree(stale, ignore_errors=True)
    for name, member in members.items():
        check()
        try:
            (temporary / name).parent.mkdir(parents=True, exist_ok=True)
            with member.open() as source, (temporary / name).open("xb") as copy:
                shutil.copyfileobj(source, copy, MIB)
        except (FileExistsError, NotADirectoryError) as cause:
            raise BundleError(f"its wheels have a file and a folder at {name[:80]!r}") from cause
    for path in (*temporary.rglob("*"), temporary):  # Flushed together, they cost a card less.
        check()
        sync_folder(path)
    temporary.rename(site)
    sync_folder(site.parent)
    sync_folder(site.parent.parent)


def verify(members: Members, site: Path, progress: Callable[[], None]) -> None:
    """Raise unless `site` holds exactly these files. Bytecode is deleted, as nobody signed it."""
    found = set()
    for path in _files_under(site):
        name = path.relative_to(site).as_posix()
        if name not in members or path.is_symlink() or not path.is_file():
            raise BundleError(f"{name[:80]!r} is not one of its files")
        with members[name].open() as signed, path.open("rb") as installed:
            while (block := signed.read(MIB)) == installed.read(MIB):
                progress()
                if not block:
                    break
            else:
                raise BundleError(f"{name} is damaged")
        found.add(name)
    if missing := set(members) - found:
        raise BundleError(f"{min(missing)} is missing")


def _files_under(folder: Path) -> Iterator[Path]:
    for each in list(os.scandir(folder)):
        if not each.is_dir(follow_symlinks=False):
            yield Path(each.path)
        elif each.name == _BYTECODE:
            shutil.rmtree(each.path)
        else:
            yield from _files_under(Path(each.path))


def _installed_path(name: str, wheel: str) -> str | None:
    """Return None for what the agent has no use for: folders, scripts, headers and bytecode."""
    parts = name.rstrip("/").split("/")
    if {"", ".", ".."} & set(parts) or any(len(os.fsencode(part)) > 255 for part in parts):
        raise BundleError(f"{wheel} holds the path {name[:80]!r}, which is not allowed")
    data = _DATA.match(name)
    if name.endswith("/") or _BYTECODE in parts or (data and not data[1]):
        return None
    return name[data.end() :] if data else name
