"""Deletes old events, but never those that say what a device runs and who deployed it."""

import sqlite3

from host_tools.fleet.events.schema import IS_ASKED, IS_SWITCH, NO_VERSION, same_model
from sdk.base.formats import AGENT
from sdk.limits import HISTORY_DAYS, MAX_EVENTS_PER_DEVICE, MAX_HISTORY_VERSIONS

DAY_MS = 86_400_000
# No command spends longer on old events than this many take to delete.
_DELETED_AT_ONCE = 20_000
# An event `e` is needed if it says what ran at the time `:end`, or who had asked for that.
_IS_NEEDED = f"""
e.version != {NO_VERSION} AND e.model != '{AGENT}' AND (e.{IS_SWITCH} OR e.{IS_ASKED}) AND EXISTS (
    SELECT 1 FROM (
        SELECT id, version, sequence FROM events INDEXED BY switches WHERE {same_model("e")}
        AND {IS_SWITCH} AND time <= :end ORDER BY time DESC, id DESC LIMIT 1
    ) AS last WHERE last.id = e.id OR (e.{IS_ASKED} AND e.sequence = (
        SELECT max(sequence) FROM events WHERE {same_model("e")} AND {IS_ASKED}
        AND version = last.version AND sequence <= last.sequence
    ))
)"""


def horizon(now: int) -> int:
    return now - HISTORY_DAYS * DAY_MS


def trim_by_age(database: sqlite3.Connection, now: int) -> bool:
    """Delete events from before the horizon, and return whether that is finished."""
    deleted = database.execute(
        "DELETE FROM events WHERE id IN (SELECT id FROM events AS e INDEXED BY events_by_time"
        f" WHERE time < :end AND NOT ({_IS_NEEDED}) ORDER BY time LIMIT {_DELETED_AT_ONCE})",
        {"end": horizon(now)},
    )
    if deleted.rowcount == _DELETED_AT_ONCE:
        return False
    database.execute("DELETE FROM event_counts WHERE NOT count")
    trim_versions(database)
    return True


def trim_versions(database: sqlite3.Connection) -> None:
    """Versions that only a device has named go first."""
    [(count,)] = database.execute("SELECT count(*) FROM event_versions")
    if count > MAX_HISTORY_VERSIONS:
        database.execute(
            "DELETE FROM event_versions WHERE id IN (SELECT id FROM event_versions"
            " ORDER BY key IS NULL, last_used DESC LIMIT -1 OFFSET ?)"
            " AND id NOT IN (SELECT version FROM events)",
            (MAX_HISTORY_VERSIONS,),
        )


def trim_by_count(database: sqlite3.Connection, device: str) -> None:
    """Requests are counted apart, so that no device can crowd out who deployed to it."""
    counts = database.execute(
        "SELECT asked, sum(count) FROM event_counts WHERE device = ? GROUP BY asked", (device,)
    )
    for asked, count in counts.fetchall():
        if count > 1.02 * MAX_EVENTS_PER_DEVICE:  # It runs over, so that this search is rare.
            extra = count - MAX_EVENTS_PER_DEVICE
            # Only a device that makes up models has so many events that are all needed.
            is_flood = not asked and count > 2 * MAX_EVENTS_PER_DEVICE
            database.execute(
                "DELETE FROM events WHERE id IN (SELECT id FROM ("
                "SELECT * FROM events INDEXED BY events_by_device"
                f" WHERE device = :device AND ({IS_ASKED}) = :asked ORDER BY time, id"
                f") AS e WHERE :all OR NOT ({_IS_NEEDED}) ORDER BY time, id LIMIT :extra)",
                {"device": device, "asked": asked, "extra": extra, "all": is_flood, "end": 2**62},
            )
            database.execute("DELETE FROM event_counts WHERE device = ? AND NOT count", (device,))
