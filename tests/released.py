"""The last release's real code, taken from git: what devices and apps still run."""

import io
import os
import subprocess
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

from sdk.base.process import python_command
from tests.tools import CACHE, ROOT, missing, program

COMMIT = "0db82afa4fd370e13c0b578cb589f8da58867ce8"
_PACKAGES = ("agent", "host_tools", "sdk")


def released_root():
    """The folder that holds its packages."""
    root = CACHE / f"released-{COMMIT[:7]}"
    if not root.is_dir():
        command = [program("git"), "-C", ROOT, "archive", COMMIT, *_PACKAGES]
        packed = subprocess.run(command, capture_output=True, timeout=60)
        if packed.returncode:
            missing(f"commit {COMMIT[:7]} of the git history")
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            with tarfile.open(fileobj=io.BytesIO(packed.stdout)) as archive:
                archive.extraction_filter = getattr(tarfile, "data_filter", None)
                archive.extractall(f"{scratch}/code")
            with suppress(OSError):  # Another test process was first.
                Path(scratch, "code").rename(root)
    return root


def released_command(module, *arguments):
    """As `python_command`, with the release's packages in place of ours."""
    python, flag, bootstrap, _, *rest = python_command(module, *map(str, arguments))
    return [python, flag, bootstrap, str(released_root()), *rest]


def as_released(process):
    """Make an `Agent` or a `Hub` that is not yet started run the release. Gives it back."""
    process.command = [process.command[0], *released_command(*process.command[4:])[1:]]
    return process


def upgrade(process):
    """Start it again with today's code, as after `edge device add`."""
    process.stop()
    process.command = [process.command[0], *python_command(*process.command[4:])[1:]]
    return process.start()


def run_released(code, *arguments, env=None, status=0):
    """Run Python `code`, in which `import sdk` gives the release's. Gives what it printed."""
    first = f"import sys; sys.path[0] = {str(released_root())!r}\n"
    result = subprocess.run(
        [sys.executable, "-c", first + code, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=300,
        env={**os.environ, **(env or {})},
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout
