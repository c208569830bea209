"""Runs the system's own tools for the installer. Standard library only."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Iterator

from agent.service.layout import LOCK
from sdk.base.locks import locked
from sdk.base.text import printable
from sdk.errors import EdgeError, InputError

# Enough to fetch a runtime over a poor link.
DOWNLOAD_SECONDS = 3600


@contextlib.contextmanager
def administering() -> Iterator[None]:
    """Be root, under systemd, and the only installer at work."""
    if not Path("/run/systemd/system").is_dir():
        raise InputError(
            "This system does not run systemd. Install the wheel with pip, and have your own "
            "supervisor start `edge-agent run --config FILE`."
        )
    if os.geteuid() != 0:
        raise InputError("Only root can change the service. Run the same command with sudo.")
    os.umask(0o022)
    os.environ["PATH"] = f"{os.environ.get('PATH', '')}:/usr/bin:/bin:/usr/sbin:/sbin".lstrip(":")
    with locked(LOCK, timeout=5, holder="Another installer"):
        yield


def say(text: str) -> None:
    # If ssh has disconnected, the work goes on silently, since stopping half-way would be worse.
    with contextlib.suppress(OSError):
        os.write(sys.stderr.fileno(), f"{printable(text)}\n".encode(errors="replace"))


def run(*command: str | Path, timeout: float = 300) -> str:
    """Run a command and return its output, or raise an error that quotes its last lines."""
    shown = " ".join([Path(command[0]).name, *map(str, command[1:])])
    try:
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout, check=False
        )
    except subprocess.TimeoutExpired:
        raise EdgeError(f"`{shown}` did not end within {timeout:g} s.") from None
    except OSError as cause:
        raise EdgeError(f"`{shown}` cannot be run: {cause.strerror}.") from cause
    if result.returncode:
        said = (result.stderr.strip() or result.stdout).decode(errors="replace").splitlines()
        raise EdgeError("\n  ".join([f"`{shown}` failed:", *said[-6:]]))
    return result.stdout.decode(errors="replace")


def succeeds(*command: str | Path) -> bool:
    try:
        run(*command)
    except EdgeError:
        return False
    return True


def apt_install(*packages: str) -> None:
    """Install packages with apt, without removing any, so that JetPack's packages stay."""
    if shutil.which("apt-get") is None:
        raise EdgeError(f"Install {' and '.join(packages)} with this system's package manager.")
    os.environ["DEBIAN_FRONTEND"] = "noninteractive"
    options = ("-y", "--no-remove", "--no-install-recommends", "-o", "DPkg::Lock::Timeout=120")
    say(f"installing {' '.join(Path(each).name for each in packages)} with apt")
    try:
        run("apt-get", "install", *options, *packages, timeout=DOWNLOAD_SECONDS)
    except EdgeError:  # A new board has old package lists, or none.
        succeeds("apt-get", "update")
        run("apt-get", "install", *options, *packages, timeout=DOWNLOAD_SECONDS)


def point(link: Path, target: Path) -> None:
    """Make or move a symbolic link in one step."""
    new = link.with_name(f".{link.name}.new")
    new.unlink(missing_ok=True)
    new.symlink_to(target)
    new.replace(link)
