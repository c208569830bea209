"""Installs and runs the converters whose own requirements must stay out of the host's Python.

A tool's folder is built under a temporary name and renamed when complete. So two installers need
no lock, and an interrupted one leaves nothing that could be taken for a finished folder.
"""

import contextlib
import hashlib
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from host_tools.base.extras import install_command
from host_tools.base.paths import user_cache
from host_tools.converters.base import NotApplicableError
from sdk.base.progress import Progress
from sdk.base.text import one_line

_STEP_SECONDS = 1800
_ABANDONED_SECONDS = 4 * _STEP_SECONDS


@dataclass(frozen=True)
class Tool:
    # The format that it converts to, as messages spell it. In lower case, that names its extra.
    format: str
    # The converter's distribution, as "name==version". A bundle records it.
    pin: str
    # The file to run, relative to the tool's folder.
    program: str
    # Given an empty place for the folder, this returns uv's arguments under each step's title.
    steps: Callable[[Path], Mapping[str, Sequence[str]]]
    # Whatever else decides the folder's content.
    depends_on: tuple[object, ...] = ()

    @property
    def folder(self) -> Path:
        digest = hashlib.sha256(repr((self.pin, *self.depends_on)).encode()).hexdigest()[:12]
        return user_cache() / f"{self.format.lower()}-converter" / digest

    def find_program(self, progress: Progress) -> Path:
        """Return the program's path. The first call on a computer downloads the tool."""
        folder = self.folder
        program = folder / self.program
        if program.exists():
            return program
        self.steps(folder)  # This may refuse the computer, before anything is written.
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            _remove_abandoned(folder.parent)
            with tempfile.TemporaryDirectory(prefix="making-", dir=folder.parent) as scratch:
                made = Path(scratch) / "environment"
                self._install(made, progress)
                if folder.exists() and not program.exists():  # Its Python was uninstalled.
                    shutil.rmtree(folder)
                made.rename(folder)
        except OSError as cause:
            if not program.exists():  # Otherwise another installer was quicker.
                raise NotApplicableError(
                    f"The {self.format} converter cannot be set up: {cause.strerror}. Free some "
                    "space in the user's cache folder, or choose another with EDGE_CACHE."
                ) from cause
        return program

    def _install(self, folder: Path, progress: Progress) -> None:
        try:
            from uv import find_uv_bin
        except ImportError as cause:
            raise needs_extra(self.format) from cause
        for step, arguments in self.steps(folder).items():
            progress(f"Setting up the {self.format} converter, once: {step}")
            # Away from the working folder, where the user's own project may configure uv.
            if problem := run_program([find_uv_bin(), "--quiet", *arguments], folder=folder.parent):
                raise NotApplicableError(
                    f"The {self.format} converter could not be set up. Check the network, or name "
                    f"your package mirror in UV_DEFAULT_INDEX, and try again. uv said: {problem}"
                )


def needs_extra(format_name: str) -> NotApplicableError:
    command = install_command(format_name.lower())
    return NotApplicableError(f"{format_name} needs an extra: {command}")


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob("making-*"):
        with contextlib.suppress(OSError):
            if time.time() - folder.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(folder)


def run_program(
    command: Sequence[str | Path],
    *,
    environment: dict[str, str] | None = None,
    folder: Path | None = None,
    last_lines: int = 4,
    seconds: int = _STEP_SECONDS,
) -> str | None:
    """Run the command, and return what went wrong if anything did."""
    try:
        done = subprocess.run(
            command,
            env=environment,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        return f"it did not finish within {seconds} s"
    if done.returncode == 0:
        return None
    if done.returncode < 0:
        return f"it crashed with signal {-done.returncode}"
    output = done.stderr.decode(errors="replace").strip().splitlines()[-last_lines:]
    return one_line(" ".join(output)) or f"exit status {done.returncode}"
