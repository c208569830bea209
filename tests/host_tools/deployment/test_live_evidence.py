"""When the canaries' live calls stop a wave, and when they let it pass."""

import random

import pytest

from host_tools.deployment.rollout.evidence import Compared, Evidence
from host_tools.deployment.rollout.shares import Share
from host_tools.deployment.rollout.waves import (
    GiveToAll,
    Phase,
    Planner,
    Policy,
    Position,
    Stop,
    Wait,
)
from sdk.findings import Changes, LiveComparison
from sdk.protocol.messages import Wave


def compared(calls, changed, repeats=0, **more):
    distinct = calls - repeats
    changes = Changes(calls, changed, distinct, changed * distinct / max(calls, 1))
    outputs = {"y": changes} if calls else {}
    return (Compared("m", LiveComparison(version="v", calls=calls, outputs=outputs, **more)),)


def steps(found, calls=500, had_apps=False, **policy):
    """The kinds of step as the soak starts, as it ends, and as the wait for evidence ends."""
    planner = Planner(Policy(Share.parse(1, ""), soak=10, **policy))
    wave = Wave(rollout="r", attempt=0, number=1, size=1)
    canary = Position("a", Phase.SERVING, wave, calls=calls, compared=found, had_apps=had_apps)
    return [type(planner.step([canary._replace(reported_at=at)], at)) for at in (0, 10, 190)]


@pytest.mark.parametrize(
    ("found", "policy", "expected"),
    [
        (compared(20, 20), {}, [Stop] * 3),
        (compared(20, 1), {}, [Wait, GiveToAll, GiveToAll]),
        (compared(5, 0), {}, [Wait, Wait, GiveToAll]),
        (compared(0, 0), {}, [Wait, Wait, GiveToAll]),
        (compared(5, 5), {}, [Wait, Wait, Stop]),
        # A still scene is one piece of evidence, however long it lasts.
        (compared(900, 900, repeats=899), {}, [Wait, Wait, Stop]),
        (compared(900, 0, repeats=899), {}, [Wait, GiveToAll, GiveToAll]),
        (compared(200, 40), {"max_change": 5}, [Stop] * 3),
        (compared(30, 1), {"max_change": 0}, [Stop] * 3),
        (compared(20, 20), {"max_change": 100}, [Wait, GiveToAll, GiveToAll]),
        (compared(0, 0, not_compared="why"), {}, [Wait, GiveToAll, GiveToAll]),
    ],
)
def test_a_wave_waits_for_evidence_but_not_for_ever(found, policy, expected):
    assert steps(found, **policy) == expected


@pytest.mark.parametrize(("had_apps", "at_10"), [(False, GiveToAll), (True, Wait)])
def test_a_wave_without_calls_waits_only_for_apps_that_called_before(had_apps, at_10):
    assert steps(compared(0, 0), 0, had_apps, min_calls=0) == [Wait, at_10, GiveToAll]


def test_looking_after_every_call_does_not_stop_a_version_at_its_limit():
    chance, stopped = random.Random(0), 0
    for _ in range(100):
        changed = 0
        for calls in range(1, 101):
            changed += chance.random() < 0.5
            if Evidence(compared(calls, changed), 50).reason_to_stop(is_final=False):
                stopped += 1
                break
    assert stopped <= 1
