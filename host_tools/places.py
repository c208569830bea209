"""Where the host keeps what it can make again."""

import os
from pathlib import Path

import platformdirs


def user_cache() -> Path:
    folder = os.environ.get("EDGE_CACHE") or platformdirs.user_cache_dir("edgeship", False)
    return Path(folder).expanduser().absolute()
