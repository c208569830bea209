"""The history's tables. Times are in milliseconds since 1970, by the clocks of hosts."""

import sqlite3

from host_tools.fleet.events.types import Action

# `model` is the name in the entry, without a shadow's ending. `time` is the latest moment at which
# the event can have happened. `mark` tells apart events that are otherwise the same.
_SCHEMA = """
CREATE TABLE IF NOT EXISTS events (
    id INTEGER PRIMARY KEY AUTOINCREMENT, device TEXT NOT NULL, model TEXT NOT NULL,
    shadow INTEGER NOT NULL, sequence INTEGER NOT NULL, action TEXT NOT NULL,
    version INTEGER NOT NULL, mark TEXT NOT NULL, time INTEGER NOT NULL, earliest INTEGER NOT NULL,
    key TEXT, reason TEXT
);
CREATE UNIQUE INDEX IF NOT EXISTS events_by_device
    ON events (device, model, shadow, sequence, action, version, mark);
CREATE INDEX IF NOT EXISTS events_by_time ON events (time);
CREATE INDEX IF NOT EXISTS events_by_model ON events (model, time);
CREATE INDEX IF NOT EXISTS switches ON events (device, model, shadow, time) WHERE {is_switch};

CREATE TABLE IF NOT EXISTS event_versions (
    id INTEGER PRIMARY KEY AUTOINCREMENT, model TEXT NOT NULL, version TEXT NOT NULL,
    first_used INTEGER NOT NULL, last_used INTEGER NOT NULL, first_asked INTEGER, key TEXT,
    last_asked INTEGER, entry BLOB, target TEXT, meta BLOB, UNIQUE (model, version)
);

CREATE TABLE IF NOT EXISTS event_counts (
    device TEXT NOT NULL, model TEXT NOT NULL, shadow INTEGER NOT NULL, asked INTEGER NOT NULL,
    count INTEGER NOT NULL, PRIMARY KEY (device, model, shadow, asked)
) WITHOUT ROWID;
CREATE TRIGGER IF NOT EXISTS event_added AFTER INSERT ON events BEGIN
    INSERT INTO event_counts VALUES (new.device, new.model, new.shadow, new.{is_asked}, 1)
        ON CONFLICT (device, model, shadow, asked) DO UPDATE SET count = count + 1;
END;
CREATE TRIGGER IF NOT EXISTS event_deleted AFTER DELETE ON events BEGIN
    UPDATE event_counts SET count = count - 1 WHERE device = old.device AND model = old.model
        AND shadow = old.shadow AND asked = (old.{is_asked});
END;

CREATE TABLE IF NOT EXISTS event_devices (
    device TEXT PRIMARY KEY, heard INTEGER, keeps_record INTEGER NOT NULL, memory BLOB NOT NULL
);
CREATE TABLE IF NOT EXISTS event_settings (name TEXT PRIMARY KEY, value);
"""
IS_ASKED = f"action IN {Action.ASKED}"
IS_SWITCH = f"action IN {Action.SWITCHES}"
# A time that is known this well is called exact.
EXACT_MS = 5000
# The `version` of an event that names none.
NO_VERSION = 0


def create_tables(database: sqlite3.Connection) -> None:
    """Add the tables if they are missing, as in a home of an earlier release."""
    if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'event_settings'").fetchone():
        schema = _SCHEMA.format(is_asked=IS_ASKED, is_switch=IS_SWITCH)
        database.executescript(f"BEGIN IMMEDIATE; {schema} COMMIT;")


def same_model(row: str) -> str:
    """Return the condition that an event has the device and the model's name of `row`."""
    return f"device = {row}.device AND model = {row}.model AND shadow = {row}.shadow"
