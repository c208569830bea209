"""The front page's figures follow a real app's calls, and cost nothing while no page is open."""

import re
import time

import pytest

import host_tools
import sdk
from host_tools.connection.blocking_link import BlockingLink
from host_tools.fleet.history import open_history
from sdk.protocol.channels import Channel
from sdk.protocol.topics import Topics
from tests.bundles import X
from tests.processes import eventually
from tests.system.dashboard.page import LAPTOP, cell, first_screen, shows
from tests.system.rig import deploy

pytestmark = pytest.mark.full


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr("host_tools.dashboard.asking.FIRST_PAUSE_SECONDS", 0.3)


def test_figures_follow_calls_a_repeated_deployment_and_a_rollback(browser, rig, agent):
    def call(count, then_shows):
        for _ in range(count):
            model.infer(X)
        eventually(lambda: cell(browser, "cam-1", "calls") == then_shows)

    def last_point():
        with open_history(rig.fleet) as history:
            return history.latencies("scaler")[-1].calls

    rig.enrol("cam-2")
    first = host_tools.deploy(bundle := rig.bundle(2), devices=["cam-1"]).version
    model = sdk.load("scaler", follow=False)
    with host_tools.open_dashboard(port=0) as dashboard:
        browser.open(dashboard.url)
        call(1200, "1,200")
        assert re.fullmatch(r"\d+ s", cell(browser, "cam-1", "age"))
        assert re.search(r"\d ms.*1 device\d+ s old", first_screen(browser, ".tile", LAPTOP))
        assert re.fullmatch(r"[\d.]+ [MGT]B", cell(browser, "cam-1", "disk"))
        assert cell(browser, "cam-1", "agent") == sdk.__version__

        deploy(bundle)
        call(0, "0")
        call(7, "7")
        assert last_point() == 7

        second = host_tools.deploy(rig.bundle(3), devices=["cam-1"]).version
        shows(browser, ".alerts", f"An app still runs {first}, and not {second}")
        assert cell(browser, "cam-1", "version") == f"{second}app: {first}"
        host_tools.rollback("scaler", devices=["cam-1"])
        eventually(lambda: cell(browser, "cam-1", "version") == first)
        assert cell(browser, "cam-1", "calls") == "0"
        assert browser.errors() == []


def test_devices_are_asked_only_while_a_page_is_open(browser, rig, agent, monkeypatch):
    monkeypatch.setattr("host_tools.dashboard.fleet_view._OPEN_SECONDS", 2)
    topic = Topics("edgeship", rig.fleet.id).of("cam-1", Channel.REQUEST)
    with (
        BlockingLink(rig.mosquitto.broker, rig.fleet.id, lambda _: [topic]) as link,
        host_tools.open_dashboard(port=0) as dashboard,
    ):
        assert list(link.messages(3)) == []
        browser.open(dashboard.url)
        assert next(link.messages(60)).topic == topic
        browser.open("about:blank")
        time.sleep(4)
        link.catch_up()
        assert list(link.messages(3)) == []
