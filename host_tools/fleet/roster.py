"""This host's copy of the signed device records. Only verified ones get in."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from host_tools.base.database import open_database
from host_tools.fleet.home import Fleet
from sdk.base.paths import LOCAL_DEVICE
from sdk.bundle.signing import Signed
from sdk.protocol import wire
from sdk.protocol.records import DeviceRecord
from sdk.protocol.topics import shard_of

ROSTER_FORMAT = 1
_SCHEMA = """
CREATE TABLE IF NOT EXISTS records (
    revision INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL UNIQUE, shard INTEGER,
    payload TEXT NOT NULL, signer TEXT NOT NULL, signature BLOB NOT NULL, ssh TEXT
);
CREATE INDEX IF NOT EXISTS records_by_shard ON records (shard);
"""


class RosterRow(NamedTuple):
    record: DeviceRecord
    signed: Signed
    # How this host logs in to the device, as JSON. It is not shared.
    ssh: str | None = None


class Roster:
    """The device records. A record is valid only while the root key that signed it is trusted."""

    def __init__(self, fleet: Fleet, database: sqlite3.Connection) -> None:
        self._fleet = fleet
        self._database = database

    def row(self, name: str) -> RosterRow | None:
        return next(iter(self._rows("WHERE name = ?", name)), None)

    def rows(self) -> list[RosterRow]:
        return self._rows("ORDER BY name")

    def shard(self, number: int) -> tuple[Signed, ...]:
        rows = self._database.execute(
            "SELECT payload, signer, signature FROM records WHERE shard = ? ORDER BY name",
            (number,),
        )
        return tuple(Signed(*row) for row in rows if row[1] in self._fleet.trust.roots)

    def changed_since(self, revision: int) -> tuple[int, set[int]]:
        """The present revision, and the shards that any command has written to since."""
        rows = self._database.execute(
            "SELECT shard, max(revision) FROM records NOT INDEXED"
            " WHERE revision > ? AND shard IS NOT NULL GROUP BY shard",
            (revision,),
        ).fetchall()
        return max((last for _, last in rows), default=revision), {shard for shard, _ in rows}

    @contextmanager
    def writing(self) -> Iterator[None]:
        with self._database:
            self._database.execute("BEGIN IMMEDIATE")
            yield

    def put(self, row: RosterRow) -> None:
        name, signed = row.record.name, row.signed
        shard = None if name == LOCAL_DEVICE else shard_of(name)
        self._database.execute(
            "REPLACE INTO records (name, shard, payload, signer, signature, ssh)"
            " VALUES (?, ?, ?, ?, ?, ?)",
            (name, shard, signed.payload, signed.key, signed.signature, row.ssh),
        )

    def merge(self, offered: Iterable[RosterRow]) -> None:
        """Keep the record with the highest number for each name."""
        with self.writing():
            for row in offered:
                current = self.row(row.record.name)
                if current is None or _rank(row) > _rank(current):
                    self.put(row._replace(ssh=current.ssh if current else None))

    def _rows(self, clause: str, *values: object) -> list[RosterRow]:
        query = f"SELECT name, payload, signer, signature, ssh FROM records {clause}"
        return [
            RosterRow(
                wire.decode(payload.encode(), DeviceRecord), Signed(payload, signer, signature), ssh
            )
            for name, payload, signer, signature, ssh in self._database.execute(query, values)
            if signer in self._fleet.trust.roots or name == LOCAL_DEVICE
        ]


def _rank(row: RosterRow) -> tuple[int, str]:
    return row.record.number, row.signed.payload


@contextmanager
def open_roster(fleet: Fleet) -> Iterator[Roster]:
    path = fleet.folder / "roster.sqlite"
    advice = (
        "If it is damaged, restore it from a backup, or move it aside: the fleet's broker, if it "
        "has one, holds a copy of the records."
    )
    with open_database(path, _SCHEMA, ROSTER_FORMAT, if_damaged=advice) as database:
        yield Roster(fleet, database)
