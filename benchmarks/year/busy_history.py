"""The history of a year in which every deployment goes to every device."""

import hashlib
import json
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from benchmarks.year.clock import YEAR
from host_tools.base.times import now_ms
from host_tools.fleet.devices import Device
from host_tools.fleet.events.log import EventLog, Record
from host_tools.fleet.events.requests import request_record
from host_tools.fleet.events.types import Action
from sdk.protocol.messages import Entry

MODEL = "everywhere"
_FIELDS = "model, shadow, sequence, action, version, mark, time, earliest, key, reason"


def count_events(folder: Path) -> int:
    with closing(sqlite3.connect(folder / "history.sqlite")) as database:
        return int(database.execute("SELECT count(*) FROM events").fetchone()[0])


def fill(folder: Path, devices: Sequence[str], deployments: int) -> None:
    """Record one device's events, and copy them for the others, which is many times quicker."""
    first, now = Device(devices[0], "", "rpi", {}), now_ms()
    with closing(sqlite3.connect(folder / "history.sqlite")) as database, database:
        database.execute("PRAGMA cache_size = -500000")
        log = EventLog(database)
        for number in range(deployments):
            at = now - 1000 * YEAR * (deployments - number) // deployments
            version = hashlib.sha256(str(number).encode()).hexdigest()
            asked = request_record(first, Entry(MODEL, at, version), "owner", now)
            done = Record(first.name, MODEL, at, Action.ACTIVATED, version, at + 9000, at + 9000)
            log.add([asked, done])
        database.execute(
            f"INSERT INTO events (device, {_FIELDS}) SELECT names.value, {_FIELDS}"
            " FROM events CROSS JOIN (SELECT value FROM json_each(?)) AS names"
            " WHERE model = ? ORDER BY time",
            (json.dumps(devices[1:]), MODEL),
        )
