"""The rollout's decisions, with no broker and no clock."""

import pytest
from msgspec.structs import replace

from host_tools.deployment.rollout.pacing import check_pacing
from host_tools.deployment.rollout.shares import Share
from host_tools.deployment.rollout.waves import (
    STUCK_SECONDS,
    Give,
    GiveToAll,
    Phase,
    Planner,
    Policy,
    Position,
    Stop,
    Wait,
)
from sdk.errors import InputError
from sdk.protocol.messages import Wave


class Fleet:
    def __init__(self, online, offline=0, canary="10%", **policy):
        phases = [Phase.OFFLINE] * offline + [Phase.SPARE] * online
        self.devices = {f"d{n}": Position(f"d{n}", phase) for n, phase in enumerate(phases)}
        self.policy = Policy(Share.parse(canary, "--canary"), **{"soak": 10, **policy})
        self.planner, self.now = Planner(self.policy), 0.0

    def step(self, after=0.0):
        self.now += after
        step = self.planner.step(list(self.devices.values()), self.now)
        if isinstance(step, Give):
            wave = Wave(rollout="r", attempt=1, number=step.number, size=step.size)
            self.set(step.names, phase=Phase.WORKING, wave=wave)
        return step

    def set(self, names, **fields):
        for name in names:
            self.devices[name] = self.devices[name]._replace(**fields)

    def soak(self, names, calls=100):
        self.set(names, phase=Phase.SERVING, calls=calls, reported_at=self.now)
        assert isinstance(self.step(), Wait)
        self.set(names, reported_at=self.now + 10)
        return self.step(after=10)


def test_waves_grow_among_the_online_devices():
    fleet, sizes = Fleet(1000, offline=500, canary="1%"), []
    step = fleet.step()
    while isinstance(step, Give):
        assert all(int(name[1:]) >= 500 for name in step.names)
        sizes.append(len(step.names))
        step = fleet.soak(step.names)
    assert (sizes, step) == ([10, 30, 120, 480], GiveToAll(5))


def test_a_wave_needs_calls_and_then_figures_from_after_its_soak():
    fleet = Fleet(20)
    names = fleet.step().names
    assert "0 of the 100 calls" in fleet.soak(names, calls=0).reason
    fleet.set(names, calls=50)
    assert "watching" in fleet.step(after=1000).reason
    assert "watching" in fleet.step(after=1000).reason
    fleet.set(names, reported_at=fleet.now)
    assert fleet.step().number == 2

    idle = Fleet(20, min_calls=0)
    assert idle.soak(idle.step().names, calls=0).number == 2


@pytest.mark.parametrize("min_calls", [100, 0])
def test_a_wave_needs_a_call_to_each_changed_member_on_any_of_its_devices(min_calls):
    fleet = Fleet(20, min_calls=min_calls)
    names = fleet.step().names
    fleet.set(names, changed={"ocr/det": 100, "ocr/rec": 0})
    if min_calls:
        assert "no app has called ocr/rec, which" in fleet.soak(names).reason
        fleet.set(names[:1], changed={"ocr/det": 100, "ocr/rec": 1})
    assert fleet.soak(names).number == 2


@pytest.mark.parametrize("tolerated", [0, 1])
def test_a_failure_in_an_earlier_wave_still_stops_it(tolerated):
    fleet = Fleet(100, max_failures=tolerated)
    first = fleet.step().names
    fleet.soak(first)
    fleet.set(first[:tolerated], phase=Phase.FAILED, reason="NaN")
    assert isinstance(fleet.step(), Wait)
    fleet.set(first[: tolerated + 1], phase=Phase.FAILED, reason="NaN")
    step = fleet.step()
    assert isinstance(step, Stop)
    assert step.reason.startswith(f"It failed on {first[0]}")


def test_stuck_canaries_get_stand_ins_but_only_so_many():
    fleet = Fleet(10)
    first = fleet.step().names
    fleet.set(first, phase=Phase.STUCK)
    assert isinstance(fleet.step(), Wait)
    stand_in = fleet.step(after=STUCK_SECONDS)
    assert (len(stand_in.names), stand_in.number) == (1, 1)
    fleet.set(stand_in.names, phase=Phase.STUCK)
    fleet.step()
    assert "none of its devices" in fleet.step(after=STUCK_SECONDS).reason
    assert fleet.soak(stand_in.names).number == 2


def test_a_straggler_holds_no_one_up_but_silence_after_the_switch_does():
    fleet = Fleet(100)
    assert fleet.soak(fleet.step().names[1:]).number == 2

    fleet = Fleet(100)
    names = fleet.step().names
    fleet.set(names[:5], phase=Phase.SILENT)
    assert "5 of 10 went silent" in fleet.soak(names[5:]).reason
    assert fleet.soak(names[4:]).number == 2


def test_a_new_planner_takes_up_whatever_was_half_published():
    fleet = Fleet(100)
    names = fleet.step().names
    fleet.set(names[4:], phase=Phase.SPARE, wave=None)
    fleet.planner = Planner(fleet.policy)
    assert fleet.step() == Give(names[4:], 1, 10)
    wave = fleet.devices[names[0]].wave
    fleet.set(names[:1], wave=replace(wave, stopped="NaN"))
    assert fleet.step() == Stop("NaN")
    fleet.set(names[:1], wave=replace(wave, number=3, last=True))
    fleet.set(names[1:2], phase=Phase.FAILED)
    assert fleet.step() == GiveToAll(3)


def test_with_no_device_online_nothing_is_released():
    assert isinstance(Fleet(0, offline=5).step(after=1e6), Wait)


@pytest.mark.parametrize(
    ("given", "total", "count"), [("10%", 11, 2), ("7%", 100, 7), ("0.1%", 5, 1), (3, 100, 3)]
)
def test_shares_round_up(given, total, count):
    assert Share.parse(given, "--canary").of(total) == count


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"canary": "0.1"}, "such as 10%"),
        ({"canary": "101%"}, "such as 10%"),
        ({"canary": "0%"}, "at least one"),
        ({"canary": 1, "soak": float("nan")}, "--soak is nan"),
        ({"canary": 1, "soak": 600}, "No wave could pass"),
        ({"canary": 1, "detach": True}, "--detach ends it"),
        ({"min_active": 1, "detach": True}, "--detach ends it"),
        ({"min_calls": 5}, "--min-calls has no effect"),
        ({"min_active": 4}, "only 3 devices"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        check_pacing(600, **{"min_active": None, **options}).needed(3)
