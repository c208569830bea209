"""What devices have reported and measured, kept in SQLite so that several commands can share it."""

import json
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple

from host_tools.fleet.devices import Device
from host_tools.fleet.home import Fleet
from sdk.errors import EdgeError
from sdk.protocol import wire
from sdk.protocol.messages import Report

HISTORY_FORMAT = 1
_SCHEMA = """
CREATE TABLE IF NOT EXISTS reports (
    device TEXT NOT NULL, key TEXT NOT NULL, report BLOB NOT NULL, seen REAL,
    PRIMARY KEY (device, key)
);
CREATE TABLE IF NOT EXISTS benchmarks (
    id INTEGER PRIMARY KEY, model TEXT NOT NULL, device TEXT NOT NULL, run TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS benchmarks_by_model ON benchmarks (model, id);
"""


class LastReport(NamedTuple):
    report: Report
    # When a host last knew the device to be online, by the host's clock.
    seen: float | None


class History:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def last_report(self, device: Device) -> LastReport | None:
        row = self._database.execute(
            "SELECT report, seen FROM reports WHERE device = ? AND key = ?",
            (device.name, device.key),
        ).fetchone()
        return LastReport(wire.decode(row[0], Report), row[1]) if row else None

    def keep_report(self, device: Device, report: Report, *, online: bool) -> None:
        self._database.execute(
            "INSERT INTO reports VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE"
            " SET report = excluded.report, seen = coalesce(excluded.seen, seen)",
            (device.name, device.key, wire.encode(report), time.time() if online else None),
        )

    def keep_benchmark(self, model: str, device: str, run: str) -> None:
        """`run` is a JSON document."""
        self._database.execute(
            "INSERT INTO benchmarks (model, device, run) VALUES (?, ?, ?)", (model, device, run)
        )

    def benchmarks(self, model: str | None, devices: Sequence[str], last: int) -> list[str]:
        """The `last` runs, oldest first. Without `model` or `devices`, those of all."""
        rows = self._database.execute(
            "SELECT run FROM benchmarks WHERE (:model IS NULL OR model = :model)"
            " AND (:devices = '[]' OR device IN (SELECT value FROM json_each(:devices)))"
            " ORDER BY id DESC LIMIT :last",
            {"model": model, "devices": json.dumps(list(devices)), "last": last},
        )
        return [run for (run,) in rows][::-1]


@contextmanager
def open_history(fleet: Fleet) -> Iterator[History]:
    path = fleet.folder / "history.sqlite"
    try:
        with closing(sqlite3.connect(path, timeout=30, isolation_level=None)) as database:
            [(found,)] = database.execute("PRAGMA user_version")
            if found > HISTORY_FORMAT:
                raise EdgeError(
                    f"{path} has format {found}, and this edgeship reads up to {HISTORY_FORMAT}. "
                    "Upgrade edgeship."
                )
            if found < HISTORY_FORMAT:
                database.execute("PRAGMA journal_mode = WAL")
                database.executescript(f"{_SCHEMA} PRAGMA user_version = {HISTORY_FORMAT};")
            database.execute("PRAGMA synchronous = NORMAL")
            yield History(database)
    except sqlite3.DatabaseError as cause:
        raise EdgeError(
            f"Cannot use {path}: {cause}. If it is damaged, move it aside; devices report again."
        ) from cause
