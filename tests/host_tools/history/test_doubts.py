"""The history names no key and no time that it cannot know."""

import time

import pytest
from msgspec.structs import replace

from agent.state.ledger import Ledger
from host_tools.base.times import milliseconds
from host_tools.cli.output import PlainConsole
from host_tools.cli.views.history import render_history
from host_tools.fleet.events.bounds import DAY_MS
from host_tools.fleet.events.log import Record
from host_tools.fleet.events.requests import request_record
from host_tools.hub.history import vouched_for
from host_tools.monitoring.history import FleetHistory
from sdk.bundle.signing import SigningKey
from sdk.limits import MAX_REPORTED_CHANGES
from sdk.protocol import wire
from sdk.protocol.messages import (
    Entry,
    Installed,
)
from sdk.protocol.records import DEPLOY, Grant
from tests.host_tools.history.story import CAM, HOUR, START, Story, deploy, events, running, version


def test_a_version_is_not_credited_to_whoever_asked_for_it_on_another_occasion(logs):
    device, log = Story(), logs()
    for number in (1, 2):
        deploy(device, log, number)
    device.now += HOUR
    device.switch(1)  # Its request was never seen here.
    device.read_by(log, live=True)
    assert running(log, device.now).key is None


def test_a_version_that_comes_back_has_the_key_that_brought_it(logs):
    device, log = Story(), logs()
    deploy(device, log, 1)
    device.now += HOUR
    refused = device.switch(1, state="rejected", reason="No such runtime.")
    log.add([request_record(CAM, refused, "refused", device.now)])
    deploy(device, log, 2)
    device.now += HOUR
    device.models["m"] = replace(
        device.models["m"], state="rolled_back", active=Installed(version(1))
    )
    device.publish()
    device.read_by(log, live=True)
    assert (running(log, device.now).version, running(log, device.now).key) == (version(1), "key-1")


def test_a_refused_bundle_is_not_credited_to_whoever_last_removed_the_model(logs):
    log = logs()
    log.add([request_record(CAM, Entry("m", START, None), "alice", START)])
    log.add([Record("cam", "m", START, "rejected", None, START + HOUR, START + HOUR)])
    assert [each.key for each in events(log)] == ["alice", None]


def test_what_ran_before_a_store_was_wiped_unheard_is_not_certain(logs):
    device, log = Story(), logs()
    deploy(device, log, 1)
    device.now += HOUR
    device.switch(2)
    meanwhile = device.now + HOUR
    device.now, device.models, device.ledger = device.now + 2 * HOUR, {}, Ledger()
    device.boot()
    device.switch(3)
    device.read_by(log, live=True)
    assert not running(log, meanwhile).certain
    assert running(log, device.now).certain


def test_a_removed_device_was_not_silent_all_its_life(logs):
    device, log = Story(), logs()
    deploy(device, log, 1)
    device.now += 9 * HOUR
    device.read_by(log, live=True)
    log.retire("cam", device.now + 9 * HOUR, device.now + 9 * HOUR)
    assert running(log, device.now - HOUR).certain
    assert milliseconds(running(log, device.now + HOUR).silent_since) == device.now

    device.now += 20 * HOUR
    device.boot()  # It has been enrolled again, with its store.
    device.read_by(log, live=True)
    assert running(log, device.now).version == version(1)
    assert running(log, START + HOUR // 2) is None


def test_a_gap_reaches_a_hub_that_came_later_and_not_one_that_listened(logs):
    device, host, listening, later = Story(), logs(), logs(), logs()
    deploy(device, host, 99)
    for number in range(MAX_REPORTED_CHANGES + 3):
        deploy(device, listening, number)
    device.read_by(host, live=True)
    for hub in (listening, later):
        device.read_by(hub, live=True)
        hub.absorb(host.unsent("hub", 1000)[0], device.now)
    then = [running(hub, START + 3 * HOUR) for hub in (listening, later)]
    assert [(it.version, it.certain) for it in then] == [(version(1), True), (version(99), False)]


@pytest.mark.parametrize("skew", [-HOUR, HOUR])
@pytest.mark.parametrize("is_live", [False, True])
def test_a_signers_wrong_clock_puts_no_request_after_its_outcome(logs, skew, is_live):
    device, log = Story(), logs()
    device.now += skew
    entry = device.switch(1)
    device.now, device.ledger = START, Ledger()
    held, device.models = device.models, {}
    device.boot()
    device.models = held
    device.publish()
    device.now += 0 if is_live else 3 * HOUR
    log.add([request_record(CAM, entry, "ci", device.now, is_new=is_live)])
    device.read_by(log, live=True)
    # The signer's own account, and a second reading, change nothing.
    log.absorb([request_record(CAM, entry, "ci", entry.sequence)], START + 4 * HOUR)
    log.add([request_record(CAM, entry, "ci", START + 4 * HOUR)])

    asked, done = events(log)
    assert (asked.action, done.action, milliseconds(done.time)) == ("deploy", "activated", START)
    if is_live or skew > 0:  # Otherwise nothing tells it from a device that was offline.
        assert not asked.exact and abs(milliseconds(asked.time) - START) <= 1


def test_the_hub_gives_no_exact_time_to_what_a_fast_clock_put_in_the_future():
    record = Record("cam", "m", 1, "activated", version(1), START + HOUR, START + HOUR)
    [taken] = vouched_for([record], Grant("ci", DEPLOY, ""), START)
    assert (taken.earliest, taken.time) == (0, START)


def test_the_record_adds_little_to_each_report_whatever_went_wrong():
    device = Story()
    for number in range(2 * MAX_REPORTED_CHANGES):
        device.now += 999 * HOUR + 1
        device.switch(number, "detector", "rejected", active=None, reason=f"{number} " * 500)
    assert device.report.changes.latest[-1].reason.startswith(f"{number} ")
    bare = replace(device.report, changes=None)
    sizes = [len(wire.encode(wire.sign(it, SigningKey(), "f"))) for it in (device.report, bare)]
    assert sizes[0] - sizes[1] < 2400


def test_the_table_keeps_text_on_its_line_and_names_the_zones_of_its_times(
    logs, capsys, monkeypatch
):
    log, meta = logs(), {"note": "[red]a\n2027-01-01 deploy\x1b[2J"}
    for at in (START, START + 180 * DAY_MS):
        log.add([request_record(CAM, Entry("m", at, version(1), meta=meta), "ci", at)])
    found = FleetHistory(events(log)[::-1], False, None, (), False, ())
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        render_history(PlainConsole(), found)
    time.tzset()
    shown = capsys.readouterr().out
    assert "Time (CEST, CET)" in shown
    assert shown.count("note=[red]a 2027-01-01 deploy [2J") == 2
