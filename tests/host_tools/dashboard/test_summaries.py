from host_tools.dashboard.latency import across_versions, over_time
from host_tools.dashboard.rollouts import rollouts
from host_tools.fleet.history import LatencyPoint
from sdk.protocol.messages import Entry, Wave

OLD, NEW = "a" * 64, "b" * 64


def point(device, version, at, ms):
    return LatencyPoint(device, version, at, ms, 2 * ms, 1, 0)


def given(state, version, sequence, **wave):
    staged = Wave(rollout="r", attempt=1, size=1, **wave) if wave else None
    return {} if state == "removed" else {"m": state}, {
        "m": Entry("m", sequence, version, wave=staged)
    }


def test_a_talkative_device_counts_once_in_a_step():
    chatter = [point("loud", OLD, at, 100) for at in range(5)]
    others = [point("a", OLD, 6, 10), point("b", OLD, 7, 12), point("a", NEW, 6000, 8)]
    steps = over_time([*chatter, *others])
    assert [(each.version, each.p50_ms, each.devices) for each in steps] == [
        ("aaaaaaaa", 12, 3),
        ("bbbbbbbb", 8, 1),
    ]


def test_versions_are_compared_on_the_devices_that_ran_both():
    old = [point("fast", OLD, 1, 10), point("slow", OLD, 1, 100), point("slower", OLD, 1, 120)]
    before, after = across_versions([*old, point("fast", NEW, 2, 15)], {})
    assert (before.p50_ms, before.low_ms, before.high_ms, before.ratio) == (100, 10, 120, None)
    assert (after.p50_ms, after.ratio) == (15, 1.5)


def test_a_canary_is_the_newest_version_although_the_old_one_was_measured_later():
    points = [point("canary", NEW, 50, 8), point("other", OLD, 60, 10)]
    ordered = across_versions(points, {OLD: 1, NEW: 40})
    assert [each.version for each in ordered] == ["aaaaaaaa", "bbbbbbbb"]


def test_a_stopped_rollout_counts_only_the_devices_that_it_reached():
    canary = given("active", OLD, 5, number=1, stopped="It gave NaN.")
    assert rollouts([given("active", OLD, 1), canary])[0].states == {"active": 1}


def test_a_rollout_is_counted_by_wave_without_those_that_it_has_not_reached():
    [rollout] = rollouts(
        [
            given("active", OLD, 1),
            given("active", NEW, 2, number=1),
            given("pending", NEW, 3, number=2),
            given("rejected", NEW, 3, number=2),
        ]
    )
    assert (rollout.version, rollout.given_at) == ("bbbbbbbb", 3)
    assert [wave.states for wave in rollout.waves] == [{"active": 1}, {"pending": 1, "rejected": 1}]


def test_a_stopped_rollout_is_shown_even_if_it_left_no_model_behind():
    [rollout] = rollouts([given("removed", None, 5, number=1, stopped="It gave NaN.")])
    assert (rollout.stopped, rollout.states) == ("It gave NaN.", {"removed": 1})
    assert rollouts([given("removed", None, 5)]) == []
