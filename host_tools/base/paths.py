"""Where the host keeps things, out of other users' sight."""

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
    """Make it, or close it to other users. False for one that is shared, or not ours to close."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    mode = folder.stat().st_mode
    if os.name == "nt" or not mode & 0o077:  # Windows keeps a user's profile private itself.
        return True
    if not mode & stat.S_ISVTX:  # As /tmp has.
        with suppress(OSError):
            folder.chmod(stat.S_IMODE(mode) & ~0o077)
    return not folder.stat().st_mode & 0o077
