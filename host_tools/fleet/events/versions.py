"""Keeps one row for each version that events name, with its first and last use."""

import sqlite3
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace


def use_version(database: sqlite3.Connection, event: Mapping[str, Any]) -> int:
    """Note that an event names the version, and return its id. `event` has a record's fields."""
    values: dict[str, Any] = {**event, "entry": None, "meta": None}
    if values["id"] is None:
        values["id"] = database.execute(
            "INSERT INTO event_versions (model, version, first_used, last_used)"
            " VALUES (:model, :version, :time, :time)",
            values,
        ).lastrowid
    changes = ["first_used = min(first_used, :time), last_used = max(last_used, :time)"]
    if event["key"] is not None:
        changes.append(
            "key = CASE WHEN first_asked <= :time THEN key ELSE :key END,"
            " first_asked = min(coalesce(first_asked, :time), :time)"
        )
    if (entry := event["entry"]) is not None:
        values["entry"] = msgspec.json.encode(replace(entry, meta={}))
        values["meta"] = msgspec.json.encode(entry.meta) if entry.meta else None
        # No sequence, however huge, makes an entry the last for ever.
        values["sequence"] = max(0, min(entry.sequence, event["time"]))
        changes.append(
            "meta = coalesce(meta, :meta),"
            " entry = CASE WHEN last_asked > :sequence THEN entry ELSE :entry END,"
            " target = CASE WHEN last_asked > :sequence THEN target ELSE :target END,"
            " last_asked = max(coalesce(last_asked, 0), :sequence)"
        )
    database.execute(f"UPDATE event_versions SET {', '.join(changes)} WHERE id = :id", values)
    return int(values["id"])
