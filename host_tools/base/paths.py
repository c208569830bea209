"""Finds the host's cache folder, and makes folders private."""

import os
import stat
from contextlib import suppress
from pathlib import Path

import platformdirs

PathLike = str | os.PathLike[str]


def user_cache() -> Path:
    folder = os.environ.get("EDGE_CACHE") or platformdirs.user_cache_dir("edgeship", False)
    return Path(folder).expanduser().absolute()


def make_private(folder: Path) -> bool:
    """Create the folder or close it to other users. Return False if it has to stay open."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    mode = folder.stat().st_mode
    if os.name == "nt" or not mode & 0o077:  # Windows keeps a user's profile private itself.
        return True
    if not mode & stat.S_ISVTX:  # A sticky folder, such as /tmp, is meant to be shared.
        with suppress(OSError):
            folder.chmod(stat.S_IMODE(mode) & ~0o077)
    return not folder.stat().st_mode & 0o077
