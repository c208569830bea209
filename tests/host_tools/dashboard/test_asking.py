"""What an open page costs a device, and when a device counts as silent."""

import pytest

from host_tools.connection.session.peer import Peer
from host_tools.dashboard.asking import Asking
from host_tools.fleet.devices import Device

DAY = 86400


def peer_named(name="cam-1"):
    return Peer(Device(name, "key", "rpi", {}))


def questions(seconds, answers=lambda number: True, on_view=()):
    asking, peer, times = Asking(), peer_named(), []
    for now in range(1, seconds, 5):
        if asking.choose([peer], on_view, now):
            times.append(now)
            if answers(len(times)):
                peer.heard_at = peer.hello_at = now
    return times


@pytest.mark.parametrize("answers", [lambda _: True, lambda _: False, lambda number: number % 2])
def test_a_page_that_stays_open_settles_at_48_questions_a_day(answers):
    times = questions(3 * DAY, answers)
    assert sum(each < 120 for each in times) >= 6
    assert sum(each < DAY for each in times) <= 115
    assert sum(each >= 2 * DAY for each in times) == pytest.approx(48, abs=2)


def test_a_device_on_view_keeps_the_shortest_pause():
    assert len(questions(600, on_view=["cam-1"])) == 60


def test_a_large_fleet_is_asked_a_few_at_a_time_and_none_is_left_out():
    asking, peers = Asking(), [peer_named(f"cam-{number}") for number in range(1000)]
    rounds = [asking.choose(peers, ["cam-999"], 1 + number / 2) for number in range(110)]
    assert rounds[0][0].device.name == "cam-999"
    assert max(map(len, rounds)) == 10
    assert len({peer.device.name for chosen in rounds for peer in chosen}) == 1000


def test_an_answer_to_another_host_saves_a_question():
    peer = peer_named()
    peer.heard_at = peer.hello_at = 100
    assert Asking().choose([peer], (), 105) == []


def test_a_device_is_silent_after_two_questions_until_it_is_heard():
    asking, peer = Asking(), peer_named()
    assert asking.choose([peer], (), 1)
    assert not asking.is_silent(peer, 20)
    assert asking.choose([peer], (), 20)
    assert [asking.is_silent(peer, now) for now in (21, 40)] == [False, True]
    asking.excuse(40)
    assert asking.choose([peer], (), 41)
    assert asking.is_silent(peer, 41)
    peer.heard_at = 42
    assert not asking.is_silent(peer, 43)


def test_a_question_that_the_broker_may_have_lost_does_not_count():
    asking, peer = Asking(), peer_named()
    for now in (1, 20):
        asking.choose([peer], (), now)
    asking.excuse(26)
    assert not asking.is_silent(peer, 100)


def test_new_connections_neither_renew_the_budget_nor_forget_who_is_silent():
    asking, well, dead = Asking(), peer_named(), peer_named("cam-2")
    for now in range(1, DAY, 5):
        if well in asking.choose([well, dead], (), now):
            well.heard_at = well.hello_at = now
    assert [asking.is_silent(each, DAY) for each in (well, dead)] == [False, True]
    well, dead = peer_named(), peer_named("cam-2")
    asking.resume(DAY, slept=3600)
    assert [asking.is_silent(each, DAY) for each in (well, dead)] == [False, True]
    assert asking.choose([well], (), DAY) == [well]
    well.heard_at = well.hello_at = DAY
    assert asking.choose([well], (), DAY + 600) == []
