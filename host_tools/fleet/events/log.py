"""Stores events, each once however often it is heard of."""

import secrets
import sqlite3
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from host_tools.fleet.events.bounds import (
    DAY_MS,
    horizon,
    trim_by_age,
    trim_by_count,
    trim_versions,
)
from host_tools.fleet.events.reading import answer
from host_tools.fleet.events.schema import (
    EXACT_MS,
    IS_ASKED,
    IS_SWITCH,
    NO_VERSION,
    create_tables,
)
from host_tools.fleet.events.types import Action, Found, Query
from host_tools.fleet.events.versions import use_version
from sdk.base.formats import AGENT, is_shadow, model_of, shadow_of
from sdk.base.paths import LOCAL_DEVICE
from sdk.protocol.messages import Entry

_OF_MODEL = "device = :device AND model = :model AND shadow = :shadow"
_SAME = (
    f"{_OF_MODEL} AND sequence = :sequence AND action = :action AND version = :id AND mark = :mark"
)
# Two accounts of one event narrow its time down. If they disagree, the earlier one stands.
_NARROWED = """
time = min(time, :time), earliest = CASE WHEN max(earliest, :earliest) <= min(time, :time)
    THEN max(earliest, :earliest) ELSE min(earliest, :earliest) END
"""
# A request that seems to follow its own outcome had a fast clock. No device moves it further than
# a wrong time zone could.
_PUT_BEFORE_OUTCOME = f"""
WITH outcome (at) AS (
    SELECT min(time) FROM events INDEXED BY events_by_device
    WHERE {_OF_MODEL} AND sequence = :sequence AND NOT {IS_ASKED}
)
UPDATE events INDEXED BY events_by_device SET (time, earliest) = (
    SELECT at - 1, CASE WHEN earliest > at + {EXACT_MS} THEN 0 ELSE min(earliest, at - 1) END
    FROM outcome
) WHERE {_OF_MODEL} AND sequence = :sequence AND +{IS_ASKED}
AND time - (SELECT at FROM outcome) BETWEEN 1 AND {DAY_MS}
"""


class Record(Struct, frozen=True, omit_defaults=True):
    """An event as it is stored, and as a host hands it to the hub."""

    device: str
    # The name in entries and reports: a model's, its shadow's or the agent's.
    name: str
    sequence: int
    action: str
    version: str | None
    time: int
    earliest: int
    mark: str = ""
    key: str | None = None
    reason: str | None = None
    # With a request for a version: what `VersionUse` keeps of it.
    entry: Entry | None = None
    target: str | None = None


class EventLog:
    """The caller puts writes into a transaction."""

    def __init__(self, database: sqlite3.Connection) -> None:
        create_tables(database)
        self._database = database
        self._run = database.execute

    def answer(self, query: Query) -> Found:
        return answer(self._database, query)

    def has_events(self) -> bool:
        return self._run("SELECT 1 FROM events LIMIT 1").fetchone() is not None

    def add(self, records: Iterable[Record], *, are_latest: bool = False) -> None:
        """With `are_latest`, each new record is known to follow its device's stored events."""
        grown = set()
        for record in records:
            if not self.narrow(record):
                if are_latest and record.action in Action.SWITCHES:
                    self._put_others_before(record)
                self._insert(record)
                grown.add(record.device)
        for device in grown:
            trim_by_count(self._database, device)

    def narrow(self, record: Record) -> bool:
        """Use the record's times to narrow its event's, and return whether that event is known."""
        values = self._values(record)
        known = self._times(values)
        is_news = known and (record.time < known[0] or record.earliest > known[1])
        # Every later account of a request only repeats its signer's clock.
        if is_news and record.action not in Action.ASKED:
            self._run(f"UPDATE events SET {_NARROWED} WHERE {_SAME}", values)
            self._run(_PUT_BEFORE_OUTCOME, values)
        return known is not None

    def absorb(self, records: Iterable[Record], now: int) -> None:
        """Add another computer's records. Its vague ones must not displace what is known here."""
        for record in records:
            known = self._times(self._values(record))
            if known and known[0] - known[1] <= EXACT_MS:
                continue  # The other clock may be off, and would put the events out of order.
            if record.action == Action.MISSED and self._has_listened(record):
                continue
            if record.action in Action.SWITCHES and record.time - record.earliest > EXACT_MS:
                if self.narrow(record) or self._is_explained(record, now):
                    continue
                record = self._before_later_entries(record)
            self.add([record])

    def running(self, device: str, name: str) -> str | None:
        """Return the version that the device last switched to."""
        last = self._last_switch(_model_values(device, name), 2**62)
        found = self._run("SELECT version FROM event_versions WHERE id = ?", (last,)).fetchone()
        return found[0] if found else None

    def switched_at(self, device: str, name: str) -> int:
        """Return the earliest time at which the device can have made its last switch."""
        [(time,)] = self._run(
            f"SELECT max(earliest) FROM events INDEXED BY switches WHERE {_OF_MODEL}"
            f" AND {IS_SWITCH}",
            _model_values(device, name),
        )
        return int(time or 0)

    def retire(self, device: str, number: int, now: int) -> None:
        """End what a device ran when it was removed from the fleet. Its events stay.

        `number` is that of the record which removed it, and so the owner's clock.
        """
        time = min(number, now)
        # When it was last heard still tells how sure its past is.
        self._run(
            "UPDATE event_devices SET memory = x'', keeps_record = 1 WHERE device = ?", (device,)
        )
        models = self._run(
            "SELECT DISTINCT model, shadow FROM event_counts WHERE device = ? AND model != ?",
            (device, AGENT),
        )
        names = [shadow_of(model) if shadow else model for model, shadow in models]
        self.add(
            Record(device, name, number, Action.RETIRED, None, time, time)
            for name in names
            if self.running(device, name)
        )

    def memory(self, device: str) -> bytes | None:
        """Return what the recorder has noted of the device's last report."""
        row = self._run("SELECT memory FROM event_devices WHERE device = ?", (device,)).fetchone()
        return row[0] if row else None

    def keep_memory(self, device: str, memory: bytes, heard: int, *, keeps_record: bool) -> None:
        self._run(
            "INSERT INTO event_devices VALUES (?, ?, ?, ?) ON CONFLICT (device) DO UPDATE SET"
            " heard = max(heard, excluded.heard), keeps_record = excluded.keeps_record,"
            " memory = excluded.memory",
            (device, heard, keeps_record, memory),
        )

    def note_connected(self, devices: Iterable[str], now: int) -> None:
        self._database.executemany(
            "UPDATE event_devices SET heard = ? WHERE device = ?", ((now, it) for it in devices)
        )

    def identity(self) -> str:
        """Return a name that no other history has, by which hosts know what they have handed it."""
        if self._setting("identity") is None:
            name = secrets.token_hex(8)
            self._run("INSERT OR IGNORE INTO event_settings VALUES ('identity', ?)", (name,))
        return str(self._setting("identity"))

    def unsent(self, hub: str, most: int) -> tuple[Sequence[Record], int | None]:
        """Return the next records for the hub, and what to give `mark_sent`. None is the end."""
        after = self._setting("sent") if self._setting("hub") == hub else 0
        rows = self._run(
            "SELECT e.id, device, e.model, shadow, sequence, action, v.version, time, earliest,"
            " mark, e.key, reason, entry, meta, target FROM events AS e LEFT JOIN event_versions"
            " AS v ON v.id = e.version WHERE e.id > ? ORDER BY e.id LIMIT ?",
            (after, most),
        ).fetchall()
        records, described = [], set()
        for _, device, model, shadow, *fields, entry, meta, target in rows:
            record = Record(device, shadow_of(model) if shadow else model, *fields)
            if device == LOCAL_DEVICE:  # Each host has one of its own.
                continue
            if entry and record.key and (model, record.version, record.key) not in described:
                described.add((model, record.version, record.key))
                entry = msgspec.json.decode(entry, type=Entry)
                entry = replace(entry, meta=msgspec.json.decode(meta) if meta else {})
                record = replace(record, entry=entry, target=target)
            records.append(record)
        return records, rows[-1][0] if rows else None

    def mark_sent(self, hub: str, last: int) -> None:
        self._run(
            "INSERT OR REPLACE INTO event_settings VALUES ('hub', ?), ('sent', ?)", (hub, last)
        )

    def is_trim_due(self, now: int) -> bool:
        return abs(now - (self._setting("trimmed") or 0)) >= DAY_MS

    def trim(self, now: int) -> None:
        if trim_by_age(self._database, now):
            self._run("INSERT OR REPLACE INTO event_settings VALUES ('trimmed', ?)", (now,))

    def _insert(self, record: Record) -> None:
        values = self._values(record)
        is_new = values["id"] is None
        if record.version is not None:
            values["id"] = use_version(self._database, values)
        if record.action in Action.SWITCHES:
            self._run(
                "UPDATE event_versions SET last_used = max(last_used, ?) WHERE id = ?",
                (record.time, self._last_switch(values, record.time)),
            )
        self._run(
            "INSERT INTO events VALUES (NULL, :device, :model, :shadow, :sequence, :action, :id,"
            " :mark, :time, :earliest, :key, :reason)",
            values,
        )
        self._run(_PUT_BEFORE_OUTCOME, values)
        if is_new and values["id"] % 1000 == 0:
            trim_versions(self._database)

    def _put_others_before(self, record: Record) -> None:
        self._run(
            f"UPDATE events INDEXED BY switches SET time = :time, earliest = min(earliest, :time)"
            f" WHERE {_OF_MODEL} AND {IS_SWITCH} AND time > :time AND sequence <= :sequence",
            self._values(record),
        )

    def _times(self, values: dict[str, Any]) -> tuple[int, int] | None:
        row = self._run(f"SELECT time, earliest FROM events WHERE {_SAME}", values).fetchone()
        return (row[0], row[1]) if row else None

    def _is_explained(self, record: Record, now: int) -> bool:
        """Whether a switch that is known here, or has been deleted for its age, may be this one."""
        found = self._run(
            f"SELECT 1 FROM events INDEXED BY switches WHERE {_OF_MODEL} AND {IS_SWITCH}"
            " AND time BETWEEN :earliest AND :time AND (version = :id OR time < :end) LIMIT 1",
            {**self._values(record), "end": horizon(now)},
        )
        return found.fetchone() is not None

    def _has_listened(self, gap: Record) -> bool:
        """Whether this history has something that the device did during another's gap."""
        found = self._run(
            f"SELECT 1 FROM events INDEXED BY events_by_device WHERE device = ? AND NOT {IS_ASKED}"
            " AND time > ? AND time < ? LIMIT 1",
            (gap.device, gap.earliest + EXACT_MS, gap.time - EXACT_MS),
        )
        return found.fetchone() is not None

    def _before_later_entries(self, record: Record) -> Record:
        [(first,)] = self._run(
            f"SELECT min(time) FROM events INDEXED BY switches WHERE {_OF_MODEL} AND {IS_SWITCH}"
            " AND time > :earliest AND time <= :time AND sequence > :sequence",
            self._values(record),
        )
        return record if first is None else replace(record, time=first - 1)

    def _last_switch(self, values: dict[str, Any], time: int) -> int:
        row = self._run(
            f"SELECT version FROM events INDEXED BY switches WHERE {_OF_MODEL} AND {IS_SWITCH}"
            " AND time <= :time ORDER BY time DESC, id DESC LIMIT 1",
            {**values, "time": time},
        ).fetchone()
        return int(row[0]) if row else NO_VERSION

    def _values(self, record: Record) -> dict[str, Any]:
        """Return the record's fields for a statement. `id` is its version's, or None if new."""
        values = {**msgspec.structs.asdict(record), **_model_values(record.device, record.name)}
        values["id"] = NO_VERSION
        if record.version is not None:
            row = self._run(
                "SELECT id FROM event_versions WHERE model = :model AND version = :version", values
            ).fetchone()
            values["id"] = row and row[0]
        return values

    def _setting(self, name: str) -> Any:
        row = self._run("SELECT value FROM event_settings WHERE name = ?", (name,)).fetchone()
        return row[0] if row else None


def _model_values(device: str, name: str) -> dict[str, Any]:
    return {"device": device, "model": model_of(name), "shadow": is_shadow(name)}
