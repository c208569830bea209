"""Builds a Python environment beside the one in service. Standard library only."""

from __future__ import annotations

import os
import secrets
import shutil
import sys
from pathlib import Path

from agent.service.layout import ENVIRONMENTS, is_hidden
from agent.service.system import DOWNLOAD_SECONDS, apt_install, run, say, succeeds
from sdk.base.paths import SYSTEM_ENVIRONMENT
from sdk.errors import EdgeError, InputError
from sdk.setup.wheel import WHEEL_NAME

_DESCRIBE = (
    "import struct, sys; print('%d %d %d' % (sys.version_info[:2] + (struct.calcsize('P'),)))"
)
# Older ones, such as Ubuntu 20.04's, do not see today's Arm wheels.
_PIP_IS_RECENT = "import pip; assert tuple(map(int, pip.__version__.split('.')[:2])) >= (20, 3)"


def choose_python(named: str | None) -> tuple[Path, str]:
    """Return the named Python, or the service's, or the system's, which has JetPack's TensorRT."""
    usual = (f"{SYSTEM_ENVIRONMENT}/bin/python", "/usr/bin/python3", sys.executable)
    found = shutil.which(named) if named else next(filter(os.path.exists, usual))
    if found is None:
        raise InputError(f"There is no Python at {named}. Give --python the path of one.")
    python = Path(found).resolve()
    try:
        major, minor, pointer_bytes = map(int, run(python, "-E", "-c", _DESCRIBE).split())
    except ValueError:
        raise InputError(f"{python} is not Python. Give --python the path of one.") from None
    if pointer_bytes != 8:
        raise InputError(
            f"{python} is a {8 * pointer_bytes}-bit Python, for which there are no runtimes. "
            "Install the 64-bit operating system, or name a 64-bit Python with --python PATH."
        )
    if (major, minor) < (3, 8):
        raise InputError(
            f"{python} is Python {major}.{minor}, and edgeship needs 3.8 or later. Install a newer "
            "one beside it, and name it with --python PATH."
        )
    if is_hidden(python):
        raise InputError(
            f"{python} is in a home or temporary folder, which the service cannot see. Name one "
            "under /usr or /opt with --python PATH."
        )
    return python, f"python{major}.{minor}"


def build(python: Path, python_name: str, wheel: bytes) -> Path:
    """A new environment with edgeship in it. It sees the system's packages and changes none."""
    folder = ENVIRONMENTS / secrets.token_hex(4)
    say(f"making an environment for {python}")
    run(python, "-I", "-m", "venv", "--without-pip", "--system-site-packages", folder)
    # What was added by hand, such as a GPU runtime, must outlive an upgrade.
    packages = Path("lib", python_name, "site-packages")
    if (SYSTEM_ENVIRONMENT / packages).is_dir():
        source = SYSTEM_ENVIRONMENT / packages
        shutil.copytree(source, folder / packages, True, copy_function=os.link, dirs_exist_ok=True)
    _provide_pip(folder / "bin/python", python_name)
    (folder / WHEEL_NAME).write_bytes(wheel)
    say("installing edgeship")
    # The code may have changed under the same version number.
    pip_install(folder, "--force-reinstall", "--no-deps", str(folder / WHEEL_NAME))
    pip_install(folder, str(folder / WHEEL_NAME))
    return folder


def pip_install(environment: Path, *arguments: str) -> None:
    pip = (environment / "bin/python", "-I", "-m", "pip", "--disable-pip-version-check")
    try:
        run(
            *pip,
            "install",
            "--no-cache-dir",
            "--prefer-binary",
            *arguments,
            timeout=DOWNLOAD_SECONDS,
        )
    except EdgeError as cause:
        raise EdgeError(
            f"{cause}\nCheck the device's clock, its network and its pip settings. With no "
            "network, name a folder of wheels as `find-links` in /etc/pip.conf."
        ) from cause


def adopt_pip_settings() -> None:
    """Under sudo, pip would not read the settings of the person who is installing."""
    if user := os.environ.get("SUDO_USER"):
        home = Path(os.path.expanduser(f"~{user}"))  # noqa: PTH111 - never raises
        for path in (home / ".config/pip/pip.conf", home / ".pip/pip.conf"):
            if path.is_file():
                os.environ.setdefault("PIP_CONFIG_FILE", str(path))
    os.environ["PIP_USER"] = "0"


def delete_unused() -> None:
    """Remove every environment but the one in service."""
    for folder in ENVIRONMENTS.glob("*"):
        if folder.resolve() != SYSTEM_ENVIRONMENT.resolve():
            shutil.rmtree(folder, ignore_errors=True)


def _provide_pip(python: Path, python_name: str) -> None:
    if succeeds(python, "-I", "-c", _PIP_IS_RECENT):
        return
    if not succeeds(python, "-I", "-c", "import pip"):
        # Debian and Ubuntu package this part of Python apart.
        if not succeeds(python, "-I", "-c", "import ensurepip"):
            try:
                apt_install(f"{python_name}-venv")
            except EdgeError as cause:
                raise EdgeError(f"This Python has neither pip nor venv. {cause}") from cause
        run(python, "-I", "-m", "ensurepip")
    if not succeeds(python, "-I", "-c", _PIP_IS_RECENT):
        pip_install(python.parent.parent, "pip>=20.3")
