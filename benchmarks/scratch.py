"""A fleet of its own for each measurement, so that none sees the user's or another's."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock


@contextmanager
def scratch_home() -> Iterator[Path]:
    """Yield an empty folder, with `EDGE_HOME` inside it."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):
        os.environ["EDGE_HOME"] = str(Path(folder, "home"))
        os.environ.pop("EDGE_STORE", None)
        yield Path(folder)
