"""A device's record and a host's reading of it, with made-up clocks and no broker."""

import random

import pytest

from agent.state.ledger import Ledger
from host_tools.base.times import milliseconds
from host_tools.fleet.devices import Device
from host_tools.fleet.events.bounds import DAY_MS
from host_tools.fleet.events.grouping import group_events
from host_tools.fleet.events.log import Record
from host_tools.fleet.events.outcomes import Clock, Sighting, take_report
from host_tools.fleet.events.requests import request_record
from host_tools.fleet.events.types import EventsQuery, RunningQuery, VersionsQuery
from host_tools.hub.history import vouched_for
from sdk.limits import HISTORY_DAYS, MAX_REPORTED_CHANGES
from sdk.protocol.messages import (
    Change,
    Changes,
    Entry,
    Report,
    Undone,
    Wave,
)
from sdk.protocol.records import DEPLOY, Grant
from sdk.store.race_results import Candidate, Race
from tests.host_tools.history.story import (
    BOARD,
    CAM,
    HOUR,
    START,
    Story,
    deploy,
    events,
    running,
    version,
)


@pytest.mark.parametrize("seed", range(60))
def test_no_time_is_made_up_and_no_switch_is_lost_whoever_listens_when(logs, seed):
    luck, device, hosts = random.Random(seed), Story(), [logs(), logs()]
    for _ in range(30):
        device.now += luck.randint(10_000, 30 * HOUR)
        step = luck.choice(["switch", "switch", "boot", "live", "retained"])
        if step == "switch" and len(device.truth) < MAX_REPORTED_CHANGES:
            device.switch(luck.randint(1, 3))
        elif step == "boot":
            device.boot()
        elif step != "switch":
            device.read_by(luck.choice(hosts), live=step == "live")
    hub = logs()
    for log in (*hosts, hub):
        device.read_by(log, live=luck.random() < 0.5)
    for host in (*hosts, *hosts):
        hub.absorb(host.unsent("hub", 1000)[0], device.now)

    for log in (*hosts, hub):
        assert [each.version for each in events(log)] == [each for _, each in device.truth]
        for event, (at, active) in zip(events(log), device.truth, strict=True):
            earliest = event.time if event.exact else event.earliest
            assert milliseconds(earliest) - 5000 * event.exact <= at <= milliseconds(event.time)
            then = running(log, at + 6000)
            assert active in (then.version, *then.maybe)


def test_a_time_is_exact_once_the_device_says_its_uptime(logs):
    device, log = Story(), logs()
    device.switch(1)
    device.now += HOUR
    device.read_by(log, live=False)
    assert not running(log, START + HOUR // 2).certain
    device.now += HOUR
    device.read_by(log, live=True)
    [event] = events(log)
    assert (event.exact, milliseconds(event.time)) == (True, START)
    assert running(log, START + HOUR // 2).certain
    assert milliseconds(running(log, START + 5 * HOUR).silent_since) == START + 2 * HOUR


def test_a_report_read_late_does_not_hide_what_the_device_did_offline(logs):
    device, log = Story(), logs()
    device.switch(1)
    retained = device.report
    device.now += HOUR
    device.switch(2)
    device.now += HOUR
    take_report(log, CAM, Sighting(retained, device.now))
    device.now += HOUR
    device.boot()
    device.read_by(log, live=True)
    assert [each.version for each in events(log)] == [version(1), version(2)]


def test_more_changes_than_a_device_remembers_leave_a_marked_gap(logs):
    device, log = Story(), logs()
    device.read_by(log, live=True)
    for number in range(MAX_REPORTED_CHANGES + 3):
        device.now += HOUR
        device.switch(number, name="quiet" if number == 0 else "m")
    device.read_by(log, live=True)
    [gap] = [each for each in events(log) if each.action == "missed"]
    assert gap.reason.startswith("3 of its changes")
    assert not any(each.certain for each in log.answer(RunningQuery(START + 2 * HOUR)).running)
    now = {each.model: each.version for each in log.answer(RunningQuery(device.now)).running}
    assert now == {"quiet": version(0), "m": version(MAX_REPORTED_CHANGES + 2)}


@pytest.mark.parametrize("is_old", [False, True])
def test_a_demotion_and_an_agents_upgrade_are_each_told_once(logs, is_old):
    device, log = Story(is_old=is_old), logs()
    demoted = Candidate(variant="onnx-int8", verdict="demoted", reason="it loses 9 points")
    for step in (
        lambda: device.switch(1, race=Race((demoted,))),
        lambda: device.switch(7, "@agent", "rolled_back", active=None, reason="It crashed."),
        lambda: device.switch(8, "@agent"),
        device.boot,
    ):
        device.now += HOUR
        step()
        device.read_by(log, live=True)
    assert [(each.model, each.action, each.reason) for each in events(log)] == [
        ("m", "activated", None),
        ("m", "demoted", "onnx-int8: it loses 9 points"),
        (None, "rolled_back", "It crashed."),
        (None, "upgraded", None),
    ]
    assert log.answer(EventsQuery()).old_agents == ("cam",) * is_old
    assert [each.model for each in log.answer(VersionsQuery()).versions] == ["m"]


def test_a_device_that_lost_its_store_and_filled_it_again_runs_its_model(logs):
    device, log = Story(), logs()
    device.switch(1)
    device.read_by(log, live=True)
    models, device.models, device.ledger = device.models, {}, Ledger()
    for held, step in (({}, device.boot), (models, device.publish)):
        device.now, device.models = device.now + HOUR, held
        step()
        device.read_by(log, live=True)
    assert [each.action for each in events(log)] == ["activated", "missed", "removed", "activated"]
    assert running(log, device.now).version == version(1)


def test_a_device_cannot_say_who_deployed(logs):
    log = logs()
    log.add([request_record(CAM, Entry("m", START, version(1)), "alice", START)])
    claims = (
        Change("m", START, "deploy", version(2)),
        Change("m", START, "activated", version(2), start=1, seconds=-1e300),
        Change("../m", 2**70, "activated", "\x1b[2J"),
    )
    report = Report((1, 1), "1", BOARD, changes=Changes("s", 3, claims), uptime=1e300)
    take_report(log, CAM, Sighting(report, START + HOUR, True, Clock(1, 1e300, START + HOUR)))
    told = {(each.action, each.version, each.key) for each in events(log)}
    assert told == {("deploy", version(1), "alice"), ("activated", version(2), None)}


def test_only_the_owner_can_tell_the_hub_what_another_key_asked_for():
    asked = [request_record(CAM, Entry("m", 1, version(1)), key, 1) for key in ("alice", "bob")]
    records = [*asked, Record("cam", "m", 1, "activated", version(1), 2, 2, key="alice")]
    for sender, keys in (("bob", ["bob", None]), ("owner", ["alice", "bob", None])):
        assert [each.key for each in vouched_for(records, Grant(sender, DEPLOY, ""), 9)] == keys


def test_a_stopped_canary_and_a_signer_with_a_fast_clock(logs):
    wave = Wave(rollout="r", attempt=1, number=1, size=1, stopped="cam gave NaN.")
    entry, log = Entry("m", START + HOUR, None, wave=wave, undoes=Undone(version(1))), logs()
    log.add([request_record(CAM, entry, "ci", START)])
    [event] = events(log)
    assert (event.action, event.reason) == ("rollback", "The rollout was stopped. cam gave NaN.")
    assert (milliseconds(event.time), event.exact, event.earliest) == (START, False, None)


def test_an_entry_with_a_huge_sequence_does_not_stay_the_last(logs):
    log = logs()
    for sequence, threads, now in ((2**70, 1, START), (START + HOUR, 2, START + HOUR)):
        entry = Entry("m", sequence, version(1), max_threads=threads)
        log.add([request_record(CAM, entry, "ci", now)])
    assert log.answer(VersionsQuery()).versions[0].entry.max_threads == 2


def test_old_events_go_and_what_runs_stays(logs):
    device, log = Story(), logs()
    for number in (1, 2, 3):
        deploy(device, log, number)
    device.now += (HISTORY_DAYS + 1) * DAY_MS
    log.trim(device.now)
    stranger = logs()
    device.read_by(stranger, live=False)
    log.absorb(stranger.unsent("hub", 100)[0], device.now)
    device.boot()
    device.read_by(log, live=True)
    assert [(each.action, each.key) for each in events(log)] == [
        ("deploy", "key-3"),
        ("activated", "key-3"),
    ]
    assert len(log.answer(VersionsQuery("m")).versions) == 3


def test_a_busy_model_does_not_crowd_out_what_else_runs(logs, monkeypatch):
    monkeypatch.setattr("host_tools.fleet.events.bounds.MAX_EVENTS_PER_DEVICE", 10)
    device, log = Story(), logs()
    deploy(device, log, 99, "quiet")
    for number in range(30):
        deploy(device, log, number)
    assert len(events(log)) == 20
    now = {each.model: each.key for each in log.answer(RunningQuery(device.now)).running}
    assert now == {"quiet": "key-99", "m": "key-29"}


def test_a_deployment_to_many_devices_is_one_group_and_a_repeat_is_another(logs):
    log, devices = logs(), [Device(f"cam-{n}", "", "rpi", {}) for n in range(50)]
    for step, number in enumerate((1, 2, 1)):
        entry = Entry("m", START + 1000 * step, version(number))
        log.add(request_record(each, entry, "ci", entry.sequence) for each in devices)
    groups = group_events(log.answer(EventsQuery()).events)
    assert [(int(each.newest.version, 16), len(each.devices)) for each in groups] == [
        (1, 50),
        (2, 50),
        (1, 50),
    ]


@pytest.mark.parametrize("is_old", [False, True])
def test_a_command_that_lags_behind_another_makes_up_no_rollback(logs, is_old):
    device, log = Story(is_old=is_old), logs()
    device.switch(1)
    device.read_by(log, live=True)
    overtaken = device.report
    device.now += HOUR
    device.switch(2)
    device.read_by(log, live=True)
    take_report(log, CAM, Sighting(overtaken, device.now + 10_000, is_current=True))
    assert [each.version for each in events(log)] == [version(1), version(2)]


def test_a_canary_that_goes_back_is_not_grouped_with_the_deployment_before(logs):
    steps = [("a", "activated", 1), ("b", "activated", 1), ("b", "deploy", 2)]
    steps += [("b", "activated", 2), ("b", "activated", 1)]
    log = logs()
    for at, (device, action, number) in enumerate(steps, START):
        log.add([Record(device, "m", at, action, version(number), at, at)])
    groups = group_events(log.answer(EventsQuery()).events)
    assert [each.devices for each in groups] == [["b"], ["b"], ["b"], ["a", "b"]]
