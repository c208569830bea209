"""Describes the installation that an upgrade builds on, for the host that picks the wheels."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from importlib import metadata

from sdk.protocol.messages import Platform

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
_EXTRA = re.compile(r"""extra\s*==\s*['"]([^'"]+)""")


def describe(installation: str) -> Platform:
    glibc = None
    with suppress(ValueError, OSError):
        glibc = (os.confstr("CS_GNU_LIBC_VERSION") or "").partition(" ")[2] or None
    return Platform(installation, glibc, _required_packages())


def _required_packages() -> dict[str, str]:
    """List only what edgeship's requirements reach, since every report carries the list."""
    found: dict[str, str] = {}
    names = ["edgeship"]
    for name in names:
        # One that cannot be read counts as missing, and must not stop the launcher.
        with suppress(metadata.PackageNotFoundError, OSError, ValueError):
            installed = metadata.distribution(name)
            if version := installed.version:
                found[name] = version
            extras = {"http"} if name == "edgeship" else set()
            for requirement in installed.requires or ():
                if (named := _NAME.match(requirement)) and extras.issuperset(
                    _EXTRA.findall(requirement)
                ):
                    normal = re.sub(r"[-_.]+", "-", named[0]).lower()
                    names += [normal] * (normal not in names)
    found.pop("edgeship", None)
    return dict(sorted(found.items()))
