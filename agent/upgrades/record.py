"""What the launcher and the agent tell each other, and where an installation keeps its upgrades.

A launcher stays on a device for years and meets every later agent, so these formats only ever
gain fields that an old launcher may drop.
"""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Optional, Tuple

import msgspec
from msgspec import Struct

from sdk.base.files import write_atomically
from sdk.base.formats import check_digest, decode_versioned
from sdk.base.text import one_line
from sdk.bundle.blob import Blob
from sdk.bundle.signing import Signed
from sdk.errors import BundleError, EdgeError
from sdk.limits import KIB
from sdk.protocol import wire
from sdk.protocol.messages import Platform
from sdk.protocol.upgrades import Upgrade

RECORD_FORMAT = 1
LAUNCH_VARIABLE = "EDGE_LAUNCH"
_COPIES = ("state.json", "state.spare")


class Staged(Struct, frozen=True):
    """An unpacked upgrade, with the proof that it was allowed."""

    version: str
    entry: Signed
    # The key lists under which the entry was taken.
    keys: Tuple[Signed, ...]

    def __post_init__(self) -> None:
        check_digest(self.version)


class Trial(Struct, frozen=True):
    staged: Staged
    # The checks that the old agent passed, and the seconds that they took.
    checks: Tuple[str, ...] = ()
    seconds: float = 0
    starts: int = 0
    # On the monotonic clock of the boot that `Record.boot` names.
    deadline: Optional[float] = None
    # Why the new agent has given up.
    ended: Optional[str] = None


class Failure(Struct, frozen=True):
    version: str
    reason: str


class Record(Struct, frozen=True, kw_only=True):
    format: int = RECORD_FORMAT
    # Part of `Platform.installation`, so that losing this record voids every earlier entry.
    nonce: str
    confirmed: Optional[Staged] = None
    trial: Optional[Trial] = None
    # Why the last trial failed, until another entry comes.
    failure: Optional[Failure] = None
    boot: str = ""
    # The confirmed agent's starts in this boot, since it last ran steadily.
    failed_starts: int = 0
    # Copies from the ledger, which outlast an emptied store.
    last: Optional[Signed] = None
    keys: Tuple[Signed, ...] = ()
    starts: int = 0


class Launch(Struct, frozen=True, kw_only=True):
    """What the launcher has started, and why."""

    folder: str
    platform: Platform
    build: Optional[str] = None
    # The upgrade that runs. None is the agent that was installed over ssh.
    version: Optional[str] = None
    on_trial: bool = False
    # Why the confirmed upgrade is not the one that runs.
    problem: Optional[str] = None

    @classmethod
    def take(cls) -> Launch | None:
        """Take it out of the environment, so that no child believes itself launched."""
        text = os.environ.pop(LAUNCH_VARIABLE, None)
        return None if text is None else msgspec.json.decode(text, type=cls)


class UpgradeFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.wheels = root / "wheels"
        self.agents = root / "agents"
        self.checkpoint = root / "checkpoint.json"
        # What last held up the agent on trial. It becomes the reason if the trial fails.
        self.trouble = root / "trouble"
        # The store of an agent that cannot open the real one.
        self.rescue = root / "rescue"

    def manifest(self, version: str) -> Path:
        return self.agents / version / "upgrade.json"

    def site(self, version: str) -> Path:
        return self.agents / version / "site"

    def read(self) -> Record | None:
        for name in _COPIES:
            with suppress(OSError, EdgeError):
                data = (self.root / name).read_bytes()
                return decode_versioned(data, Record, RECORD_FORMAT, name)
        return None

    def write(self, record: Record) -> None:
        for name in reversed(_COPIES):  # The first copy is the one that is read, so it goes last.
            write_atomically(self.root / name, msgspec.json.encode(record))

    def read_manifest(self, version: str) -> Upgrade:
        try:
            data = self.manifest(version).read_bytes()
        except OSError:
            data = b""
        if Blob.of_bytes(data).sha256 != version:
            raise BundleError("its manifest is damaged or missing")
        return wire.decode(data, Upgrade)

    def delete_unused(self, confirmed: str | None, wanted: str | None) -> None:
        """Keep the confirmed agent, and the wheels of the `wanted` one, which a retry needs."""
        needed: set[str] = set()
        for version in filter(None, (confirmed, wanted)):
            with suppress(EdgeError):
                needed.update(blob.sha256 for blob in self.read_manifest(version).wheels.values())
        folders = (
            *(path for path in self.root.parent.glob("*") if path != self.root),
            *(path for path in self.agents.glob("*") if path.name not in (confirmed, wanted)),
            *(path for path in self.agents.glob("*/site*") if path.parent.name != confirmed),
        )
        for path in folders:
            shutil.rmtree(path, ignore_errors=True)
        wheels = (path for path in self.wheels.glob("*") if path.name not in needed)
        for path in (*wheels, self.checkpoint):
            with suppress(OSError):
                path.unlink()

    def note_trouble(self, trouble: object) -> None:
        with suppress(OSError):
            self.trouble.write_text(one_line(trouble), "utf-8")

    def last_trouble(self) -> str:
        try:
            with self.trouble.open("rb") as file:
                return one_line(file.read(KIB).decode(errors="replace"))
        except OSError:
            return ""
