"""The manifest of an agent upgrade, which an entry under the name `AGENT` vouches for."""

from __future__ import annotations

import re
from typing import Dict

from sdk.bundle.blob import Blob
from sdk.limits import MAX_UPGRADE_WHEELS
from sdk.protocol import wire
from sdk.protocol.messages import Message

_WHEEL = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.+!-]{0,200}\.whl")
_OWN_WHEEL = re.compile(r"edgeship-(\d[^-]*)-.+\.whl")


class Upgrade(Message, frozen=True):
    """A new agent. Its wheels lie over the packages that were installed over ssh."""

    kind = "upgrade"
    # By file name: edgeship's wheel, and each one that the device's `Platform` lacks.
    wheels: Dict[str, Blob]

    def __post_init__(self) -> None:
        if len(self.wheels) > MAX_UPGRADE_WHEELS:
            raise ValueError(f"an upgrade holds up to {MAX_UPGRADE_WHEELS} wheels")
        for name in self.wheels:
            if not _WHEEL.fullmatch(name):
                raise ValueError(f"{name[:80]!r} is not the name of a wheel")
        if sum(bool(_OWN_WHEEL.fullmatch(name)) for name in self.wheels) != 1:
            raise ValueError("an upgrade holds exactly one wheel of edgeship")

    @property
    def version(self) -> str:
        """The hash of this manifest as a host encodes it, which is what an entry names."""
        return Blob.of_bytes(wire.encode(self)).sha256

    @property
    def agent(self) -> str:
        """edgeship's version number, such as "0.2.0"."""
        return self._own_wheel.split("-")[1]

    @property
    def build(self) -> str:
        """The hash of edgeship's wheel, which tells two agents with one number apart."""
        return self.wheels[self._own_wheel].sha256

    @property
    def _own_wheel(self) -> str:
        return next(filter(_OWN_WHEEL.fullmatch, self.wheels))


def is_lower(number: str, than: str) -> bool:
    """Compare version numbers of edgeship. "0.2rc1" is lower than "0.2", which equals "0.2.0"."""
    return _rank(number) < _rank(than)


def _rank(number: str) -> tuple[tuple[int, ...], bool]:
    release = re.match(r"[\d.]*", number)
    assert release is not None
    parts = [int(part) for part in release[0].split(".") if part]
    while parts and parts[-1] == 0:
        parts.pop()
    return tuple(parts), not number[release.end() :].startswith(("a", "b", "rc", "dev"))
