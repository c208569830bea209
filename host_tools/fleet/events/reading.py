"""Answers queries from the history's tables."""

import json
import sqlite3
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

import msgspec

from host_tools.fleet.events.schema import EXACT_MS, IS_ASKED, IS_SWITCH, NO_VERSION, same_model
from host_tools.fleet.events.types import (
    Action,
    Event,
    EventsQuery,
    Found,
    Query,
    Running,
    RunningQuery,
    VersionsQuery,
    VersionUse,
)
from sdk.base.formats import AGENT
from sdk.base.paths import LOCAL_DEVICE
from sdk.limits import MAX_LISTED_EVENTS, MAX_REPORTED_CHANGES
from sdk.protocol.messages import Entry

_OF_DEVICES = "device IN (SELECT value FROM json_each(:devices))"
# Up to this many devices' events are sorted. Those of more are found sooner by their time.
_FEW_DEVICES = 30
# A device that is connected may go unnoticed for this long.
_SILENCE_MS = 600_000
_OF_SHADOWS: dict[str, str] = {
    Action.REMOVE: Action.END_SHADOW,
    Action.ACTIVATED: Action.SHADOWED,
    Action.REMOVED: Action.SHADOW_ENDED,
}

# An outcome has the key of the entry that it answers, if that entry asked for its version.
_EVENTS = f"""
SELECT time, earliest, device, e.model, shadow, v.version, action, meta, reason, coalesce(e.key, (
    SELECT key FROM events WHERE {same_model("e")} AND sequence = e.sequence AND {IS_ASKED}
        AND version = e.version AND e.action NOT IN {(Action.LOADED, Action.ROLLED_BACK)}
        AND NOT (e.action = '{Action.REJECTED}' AND e.version = {NO_VERSION})
))
FROM events AS e INDEXED BY {{index}} LEFT JOIN event_versions AS v ON v.id = e.version
WHERE {{where}} ORDER BY time DESC, e.id DESC LIMIT :limit
"""
# The key of a request for the version to which `s` is a switch.
_KEY = f"""
SELECT key FROM events INDEXED BY events_by_device WHERE {same_model("n")}
AND sequence {{sequence}} AND +version = s.version AND +{IS_ASKED} ORDER BY sequence DESC LIMIT 1
"""
# The key that had brought the version to which a device has gone back by itself. It is '' if that
# switch has no key, and NULL if the switch is not on record.
_EARLIER_KEY = f"""
SELECT coalesce(({_KEY.format(sequence=f"= o.sequence AND o.action = '{Action.ACTIVATED}'")}), '')
FROM events AS o INDEXED BY switches WHERE {same_model("n")} AND {IS_SWITCH} AND time <= s.time
AND version = s.version AND action != '{Action.ROLLED_BACK}' ORDER BY time DESC, id DESC LIMIT 1
"""
_RUNNING = f"""
SELECT n.device, n.model, n.shadow, v.version, s.time, v.meta,
    max(coalesce(d.heard, 0), coalesce(s.earliest, 0)),
    CASE s.action WHEN '{Action.ACTIVATED}' THEN ({_KEY.format(sequence="= s.sequence")})
        WHEN '{Action.ROLLED_BACK}' THEN nullif(coalesce(
            ({_EARLIER_KEY}), ({_KEY.format(sequence="<= s.sequence")})
        ), '') END,
    (SELECT (SELECT version FROM event_versions WHERE id = a.version)
        FROM events AS a INDEXED BY events_by_device WHERE {same_model("n")}
        AND sequence <= max(:at, coalesce(s.sequence, 0)) AND +{IS_ASKED}
        AND (+time <= :at OR +sequence <= s.sequence) ORDER BY sequence DESC LIMIT 1),
    (SELECT json_group_array((SELECT version FROM event_versions WHERE id = later.version)) FROM (
        SELECT version, earliest, time FROM events INDEXED BY switches WHERE {same_model("n")}
        AND {IS_SWITCH} AND time > :at ORDER BY time, id LIMIT {MAX_REPORTED_CHANGES}
    ) AS later WHERE earliest <= :at AND time - earliest > {EXACT_MS}),
    s.action
FROM (SELECT DISTINCT device, model, shadow FROM event_counts WHERE count AND {{where}}) AS n
LEFT JOIN events AS s ON s.id = (
    SELECT id FROM events INDEXED BY switches WHERE {same_model("n")} AND {IS_SWITCH}
    AND time <= :at ORDER BY time DESC, id DESC LIMIT 1
)
LEFT JOIN event_versions AS v ON v.id = s.version AND s.version != {NO_VERSION}
LEFT JOIN event_devices AS d ON d.device = n.device
ORDER BY n.device, n.model, n.shadow
"""


def answer(database: sqlite3.Connection, query: Query) -> Found:
    if isinstance(query, EventsQuery):
        return Found(events=_events(database, query), old_agents=_old_agents(database, query))
    if isinstance(query, RunningQuery):
        return Found(running=_running(database, query), old_agents=_old_agents(database, query))
    if isinstance(query, VersionsQuery):
        return Found(versions=_versions(database, query))
    names = database.execute("SELECT DISTINCT device, model FROM event_counts").fetchall()
    models = {model for _, model in names} - {AGENT}
    return Found(models=tuple(sorted(models)), devices=tuple(sorted({row[0] for row in names})))


def _events(database: sqlite3.Connection, query: EventsQuery) -> tuple[Event, ...]:
    conditions = {
        "e.model = :model": query.model is not None,
        _OF_DEVICES: bool(query.devices),
        "time >= :since": query.since is not None,
        "time <= :until": query.until is not None,
    }
    index = "events_by_time" if query.model is None else "events_by_model"
    if 0 < len(query.devices) <= _FEW_DEVICES:
        index = "events_by_device"
    where = " AND ".join(text for text, applies in conditions.items() if applies) or "1"
    values = {**_values(query), "limit": max(0, min(query.limit, MAX_LISTED_EVENTS + 1))}
    rows = database.execute(_EVENTS.format(index=index, where=where), values)
    return tuple(
        Event(
            time=_moment(time),
            exact=(exact := time - earliest <= EXACT_MS),
            earliest=None if exact or not earliest else _moment(earliest),
            device=device,
            model=None if model == AGENT else model,
            shadow=bool(shadow),
            version=version,
            action=_OF_SHADOWS.get(action, action) if shadow else action,
            key=key,
            meta=dict(_meta(meta)),
            reason=reason,
        )
        for time, earliest, device, model, shadow, version, action, meta, reason, key in rows
    )


def _running(database: sqlite3.Connection, query: RunningQuery) -> tuple[Running, ...]:
    where = [f"model != '{AGENT}'", *["model = :model"] * (query.model is not None)]
    where += [_OF_DEVICES] * bool(query.devices)
    rows = database.execute(_RUNNING.format(where=" AND ".join(where)), _values(query)).fetchall()
    gaps = database.execute(
        "SELECT device FROM events INDEXED BY events_by_model"
        " WHERE model = ? AND time > ? AND earliest <= ? AND action = ?",
        (AGENT, query.at, query.at, Action.MISSED),
    )
    missed, found = {device for (device,) in gaps}, []
    for device, model, shadow, version, since, meta, heard, key, asked, later, action in rows:
        maybe = tuple(each for each in dict.fromkeys(json.loads(later)) if each != version)
        is_awaited = asked is not None and not shadow and action != Action.RETIRED
        if version is None and not maybe and not is_awaited:
            continue
        # The local device does nothing unless a command starts its agent.
        is_silent = 0 < heard < query.at - _SILENCE_MS and not maybe and device != LOCAL_DEVICE
        found.append(
            Running(
                device=device,
                model=model,
                shadow=bool(shadow),
                version=version,
                since=_moment(since) if version else None,
                key=key if version else None,
                meta=dict(_meta(meta)),
                certain=not (maybe or is_silent or device in missed),
                maybe=maybe,
                asked=asked,
                silent_since=_moment(heard) if is_silent else None,
            )
        )
    return tuple(found)


def _versions(database: sqlite3.Connection, query: VersionsQuery) -> tuple[VersionUse, ...]:
    rows = database.execute(
        "SELECT model, version, first_used, last_used, key, meta, entry, target FROM event_versions"
        " WHERE model != ? AND model = coalesce(?, model) ORDER BY first_used DESC, id DESC",
        (AGENT, query.model),
    )
    return tuple(
        VersionUse(
            model=model,
            version=version,
            first_used=_moment(first),
            last_used=_moment(last),
            key=key,
            meta=dict(_meta(meta)),
            entry=msgspec.json.decode(entry, type=Entry) if entry else None,
            target=target,
        )
        for model, version, first, last, key, meta, entry, target in rows
    )


def _old_agents(database: sqlite3.Connection, query: EventsQuery | RunningQuery) -> tuple[str, ...]:
    rows = database.execute(
        "SELECT device FROM event_devices WHERE NOT keeps_record"
        f" AND {_OF_DEVICES if query.devices else 1} ORDER BY device",
        _values(query),
    )
    return tuple(device for (device,) in rows)


def _values(query: EventsQuery | RunningQuery) -> dict[str, Any]:
    return {**msgspec.structs.asdict(query), "devices": json.dumps(query.devices)}


@lru_cache(maxsize=256)
def _meta(stored: bytes | None) -> dict[str, str]:
    return msgspec.json.decode(stored, type=dict[str, str]) if stored else {}


def _moment(milliseconds: int) -> datetime:
    return datetime.fromtimestamp(milliseconds / 1000, UTC)
