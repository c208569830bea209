"""What devices have reported and measured, kept in SQLite so that several commands can share it."""

import json
import os
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from host_tools.base.database import open_database
from host_tools.base.times import now_ms
from host_tools.fleet.devices import Device
from host_tools.fleet.events.log import EventLog
from host_tools.fleet.home import Fleet
from host_tools.fleet.roster import open_roster
from sdk.base.formats import is_digest, is_name
from sdk.limits import MAX_LATENCY_POINTS, MAX_MEMBERS, MAX_MODELS_PER_DEVICE
from sdk.metrics import Figures
from sdk.protocol import wire
from sdk.protocol.messages import Report, ReportedModel

HISTORY_FORMAT = 1
_SCHEMA = """
CREATE TABLE IF NOT EXISTS reports (
    device TEXT NOT NULL, key TEXT NOT NULL, report BLOB NOT NULL, seen REAL,
    PRIMARY KEY (device, key)
);
CREATE TABLE IF NOT EXISTS retained (
    device TEXT PRIMARY KEY, key TEXT NOT NULL, desired BLOB NOT NULL, report BLOB
);
CREATE TABLE IF NOT EXISTS benchmarks (
    id INTEGER PRIMARY KEY, model TEXT NOT NULL, device TEXT NOT NULL, run TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS benchmarks_by_model ON benchmarks (model, id);
CREATE TABLE IF NOT EXISTS latencies (
    id INTEGER PRIMARY KEY, device TEXT NOT NULL, model TEXT NOT NULL, version TEXT NOT NULL,
    at REAL NOT NULL, p50_ms REAL NOT NULL, p95_ms REAL, calls INTEGER, errors INTEGER
);
CREATE INDEX IF NOT EXISTS latencies_by_device ON latencies (device, model, id);
CREATE INDEX IF NOT EXISTS latencies_by_model ON latencies (model, at);
"""
# Apart from the schema, since a history of an earlier release lacks them.
_ORIGINS = """
CREATE TABLE IF NOT EXISTS origins (
    id INTEGER PRIMARY KEY, version TEXT NOT NULL, folder BLOB NOT NULL, named INTEGER NOT NULL,
    UNIQUE (version, folder)
)
"""
_METRICS = """
CREATE TABLE IF NOT EXISTS metrics (
    device TEXT PRIMARY KEY, key TEXT NOT NULL, figures BLOB NOT NULL, at REAL NOT NULL
)
"""
_MOST_ORIGINS = 100_000
_POINT = "device, version, at, p50_ms, p95_ms, calls, errors"
POINT_SECONDS = 300
_LARGEST_COUNT = 2**63 - 1


class LastReport(NamedTuple):
    report: Report
    # When a host last knew the device to be online, by the host's clock.
    seen: float | None


class LastMetrics(NamedTuple):
    """What a device last answered when it was asked, without what its reports have overtaken."""

    figures: dict[str, Figures]
    at: float


class LatencyPoint(NamedTuple):
    """A device's metrics for one model, with the time on the host's clock when they arrived."""

    device: str
    version: str
    at: float
    p50_ms: float
    p95_ms: float | None
    calls: int
    errors: int


class ModelOrigin(NamedTuple):
    """The folder on this host that a version's model came from, which no manifest records."""

    folder: Path
    # True if the user chose the name in the manifest.
    named: bool


class History:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self.events = EventLog(database)

    @contextmanager
    def batch(self) -> Iterator[None]:
        """One transaction, which makes many writes cheap. Other writers wait for its end."""
        if self._database.in_transaction:
            yield
            return
        self._database.execute("BEGIN IMMEDIATE")
        with self._database:
            yield

    def tidy_events(self, fleet: Fleet) -> None:
        """Note which devices have left the fleet, and once a day delete the oldest events."""
        with open_roster(fleet) as roster:
            removed = [row.record for row in roster.rows() if row.record.removed]
        now = now_ms()
        leaving = [each for each in removed if self.events.memory(each.name)]
        if leaving or self.events.is_trim_due(now):
            with self.batch():
                for record in leaving:
                    self.events.retire(record.name, record.number, now)
                self.events.trim(now)

    def last_report(self, device: Device) -> LastReport | None:
        row = self._database.execute(
            "SELECT report, seen FROM reports WHERE device = ? AND key = ?",
            (device.name, device.key),
        ).fetchone()
        return LastReport(wire.decode(row[0], Report), row[1]) if row else None

    def last_seen(self) -> dict[tuple[str, str], float | None]:
        """Return when each device was last online, by its name and key."""
        rows = self._database.execute("SELECT device, key, seen FROM reports")
        return {(device, key): seen for device, key, seen in rows}

    def keep_report(self, device: Device, report: Report, *, online: bool) -> None:
        row, seen = (device.name, device.key, wire.encode(report)), time.time() if online else None
        # Nearly every report that a command reads is saved already.
        if self._database.execute(
            "UPDATE reports SET seen = coalesce(?, seen)"
            " WHERE device = ? AND key = ? AND report = ?",
            (seen, *row),
        ).rowcount:
            return
        self._take_reported_metrics(device, report, online=online)
        self._database.execute(
            "INSERT INTO reports (device, key, report, seen) VALUES (?, ?, ?, ?)"
            " ON CONFLICT (device, key) DO UPDATE"
            " SET report = excluded.report, seen = coalesce(excluded.seen, seen)",
            (*row, seen),
        )

    def keep_metrics(self, device: Device, figures: Mapping[str, Figures]) -> None:
        """Save metrics that were measured just now."""
        with self.batch():
            self._keep_last_metrics(device, LastMetrics(dict(figures), time.time()))
            self._keep_points(device, figures)

    def last_metrics(self, device: Device) -> LastMetrics:
        self._database.execute(_METRICS)
        rows = self._database.execute(
            "SELECT figures, at FROM metrics WHERE device = ? AND key = ?",
            (device.name, device.key),
        )
        for figures, at in rows.fetchall():
            with suppress(msgspec.DecodeError):  # A damaged row is as good as none.
                return LastMetrics(msgspec.json.decode(figures, type=dict[str, Figures]), at)
        return LastMetrics({}, 0)

    def _keep_last_metrics(self, device: Device, metrics: LastMetrics) -> None:
        self._database.execute(_METRICS)
        self._database.execute(
            "INSERT OR REPLACE INTO metrics (device, key, figures, at) VALUES (?, ?, ?, ?)",
            (device.name, device.key, msgspec.json.encode(metrics.figures), metrics.at),
        )

    def _take_reported_metrics(self, device: Device, report: Report, *, online: bool) -> None:
        """Take what is new in a report, which repeats its metrics for hours.

        A count cannot tell what is new: a deployment, a rollback and a power cut all set it back.
        """
        last = self.last_report(device)
        has_run_on = last is not None and last.report.counter[0] == report.counter[0]
        if last is not None and has_run_on and report.counter <= last.report.counter:
            return  # Another command has got here first.
        before = last.report.models if last else {}
        known, at = self.last_metrics(device)
        valid = {
            model: figures
            for model, figures in known.items()
            if has_run_on and _counted(before.get(model)) == _counted(report.models.get(model))
        }
        if valid != known:
            self._keep_last_metrics(device, LastMetrics(valid, at))
        new = {
            model: each.figures
            for model, each in report.models.items()
            if each.figures and (model not in before or before[model].figures != each.figures)
        }
        if online:  # A retained report may be of any age.
            self._keep_points(device, new)

    def _keep_points(self, device: Device, figures: Mapping[str, Figures]) -> None:
        """Each device keeps its last `MAX_LATENCY_POINTS` points."""
        served = (
            pair
            for name, whole in list(figures.items())[:MAX_MODELS_PER_DEVICE]
            for pair in list(whole.by_model(name).items())[:MAX_MEMBERS]
        )
        for model, each in served:
            is_named = all(map(is_name, model.split("/", 1)))
            if each.p50_ms is not None and is_named and is_digest(each.version):
                calls, errors = (min(abs(n), _LARGEST_COUNT) for n in (each.calls, each.errors))
                point = LatencyPoint(
                    device.name, each.version, time.time(), each.p50_ms, each.p95_ms, calls, errors
                )
                with self.batch():
                    self._keep_point(model, point)

    def latencies(
        self, model: str, device: str | None = None, since: float = 0.0
    ) -> list[LatencyPoint]:
        """Return a model's points, oldest first, for one device or for all."""
        rows = self._database.execute(
            f"SELECT {_POINT} FROM latencies WHERE model = :model AND at >= :since"
            f" {'AND device = :device' if device else ''} ORDER BY at, id",
            {"model": model, "device": device, "since": since},
        )
        return [LatencyPoint(*row) for row in rows]

    def latest_latencies(self, model: str) -> list[LatencyPoint]:
        """The last point of each version on each device, oldest first."""
        rows = self._database.execute(
            f"SELECT {_POINT} FROM latencies WHERE id IN"
            " (SELECT max(id) FROM latencies WHERE model = ? GROUP BY device, version)"
            " ORDER BY at, id",
            (model,),
        )
        return [LatencyPoint(*row) for row in rows]

    def retained(self, device: Device) -> tuple[bytes, bytes | None] | None:
        """Return the device's desired document, and its signed report, which only a hub saves."""
        row = self._database.execute(
            "SELECT desired, report FROM retained WHERE device = ? AND key = ?",
            (device.name, device.key),
        ).fetchone()
        return (row[0], row[1]) if row else None

    def keep_retained(self, device: Device, desired: bytes, report: bytes | None) -> None:
        self._database.execute(
            "INSERT OR REPLACE INTO retained (device, key, desired, report) VALUES (?, ?, ?, ?)",
            (device.name, device.key, desired, report),
        )

    def forget(self, device: str) -> None:
        self._database.execute(_METRICS)
        for table in ("reports", "retained", "latencies", "metrics"):
            self._database.execute(f"DELETE FROM {table} WHERE device = ?", (device,))

    def _keep_point(self, model: str, point: LatencyPoint) -> None:
        run = self._database.execute
        recent = run(
            f"SELECT id, {_POINT} FROM latencies WHERE device = ? AND model = ?"
            " ORDER BY id DESC LIMIT 2",
            (point.device, model),
        ).fetchall()
        known = [LatencyPoint(*row[1:]) for row in recent]
        same = [each for each in known if each.version == point.version]
        if same and same[0] is known[0]:
            if (point.calls, point.p50_ms) == (same[0].calls, same[0].p50_ms):  # No app has called.
                return
            # Replace the newest point until it is `POINT_SECONDS` after the one before it.
            if len(same) == 2 and same[0].at - same[1].at < POINT_SECONDS:
                run("DELETE FROM latencies WHERE id = ?", (recent[0][0],))
        run(
            f"INSERT INTO latencies (model, {_POINT}) VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            (model, *point),
        )
        run(
            "DELETE FROM latencies WHERE id IN"
            " (SELECT id FROM latencies WHERE device = ? ORDER BY id DESC LIMIT -1 OFFSET ?)",
            (point.device, MAX_LATENCY_POINTS),
        )

    def keep_origin(self, version: str, origin: ModelOrigin) -> None:
        run = self._database.execute
        with self.batch():
            run(_ORIGINS)
            added = run(
                "INSERT OR REPLACE INTO origins (version, folder, named) VALUES (?, ?, ?)",
                (version, os.fsencode(origin.folder), origin.named),
            )
            run("DELETE FROM origins WHERE id <= ? - ?", (added.lastrowid, _MOST_ORIGINS))

    def origins(self, version: str) -> list[ModelOrigin]:
        """Return the folders that the version was built from, the latest first."""
        self._database.execute(_ORIGINS)
        rows = self._database.execute(
            "SELECT folder, named FROM origins WHERE version = ? ORDER BY id DESC", (version,)
        )
        return [ModelOrigin(Path(os.fsdecode(folder)), bool(named)) for folder, named in rows]

    def keep_benchmark(self, model: str, device: str, run: str) -> None:
        """`run` is a JSON document."""
        self._database.execute(
            "INSERT INTO benchmarks (model, device, run) VALUES (?, ?, ?)", (model, device, run)
        )

    def benchmarks(self, model: str | None, devices: Sequence[str], last: int) -> list[str]:
        """Return the `last` runs, oldest first, of `model` and `devices` if those are given."""
        rows = self._database.execute(
            "SELECT run FROM benchmarks"
            " WHERE (:model IS NULL OR model = :model OR instr(model, :model || '/') = 1)"
            " AND (:devices = '[]' OR device IN (SELECT value FROM json_each(:devices)))"
            " ORDER BY id DESC LIMIT :last",
            {"model": model, "devices": json.dumps(list(devices)), "last": last},
        )
        return [run for (run,) in rows][::-1]


def _counted(model: ReportedModel | None) -> object:
    """Return what changes in a report when a model's counts start again, or are recorded."""
    return model and (model.sequence, model.state, model.figures)


@contextmanager
def open_history(fleet: Fleet) -> Iterator[History]:
    path = fleet.folder / "history.sqlite"
    advice = "If it is damaged, move it aside: devices report again, but their past is lost."
    with open_database(path, _SCHEMA, HISTORY_FORMAT, if_damaged=advice, wal=True) as database:
        yield History(database)
