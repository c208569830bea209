"""Deploy options travel as one policy, and lie flat in messages and stored files."""

from typing import Optional

import msgspec
import pytest

from sdk.protocol import wire
from sdk.protocol.messages import Entry, Installed
from sdk.store.policy import RacePolicy, RunPolicy, with_fields_of
from sdk.store.race_results import Race
from sdk.store.reader import InstalledVersion

VERSION = "a" * 64
POLICY = RunPolicy(require="cuda", max_threads=2, allow_interface_change=True, max_latency_ms=5.0)


def test_an_entry_has_the_options_where_the_first_release_put_them():
    entry = POLICY.applied_to(Entry("m", 1, VERSION, epoch=3))
    assert wire.encode(entry).decode() == (
        f'{{"model":"m","sequence":1,"version":"{VERSION}","require":"cuda",'
        '"allow_interface_change":true,"max_latency_ms":5.0,"max_threads":2,"epoch":3}'
    )
    assert RunPolicy.of(wire.decode(wire.encode(entry), Entry)) == POLICY


@pytest.mark.parametrize("record", [Installed(VERSION), InstalledVersion(VERSION, Race())])
def test_a_version_keeps_only_the_options_of_its_race(record):
    kept = RacePolicy.of(POLICY.applied_to(Entry("m", 1, VERSION))).applied_to(record)
    restored = RacePolicy.of(kept).applied_to(Entry("m", 2, VERSION))
    assert RunPolicy.of(restored) == RunPolicy(require="cuda", max_threads=2)


def test_a_new_option_needs_no_line_in_a_message():
    class Later(RunPolicy, frozen=True, kw_only=True):
        priority: Optional[int] = None

    message, policy = with_fields_of(Later)(Entry), Later(priority=7)
    data = wire.encode(policy.applied_to(message("m", 1, None)))
    assert msgspec.json.decode(data) == {
        "model": "m",
        "sequence": 1,
        "version": None,
        "priority": 7,
    }
    assert Later.of(wire.decode(data, message)) == policy
    assert wire.decode(data, Entry) == Entry("m", 1, None)
