"""Whatever goes wrong with real agents is named on the first screen, until it is over."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest

import host_tools
import sdk
from host_tools.enrolment.keys import add_key
from tests.processes import Hub, eventually
from tests.serving import NEGATIVE, nan_on_negatives
from tests.system.dashboard.page import LAPTOP, PHONE, Dashboard, cell, clears, first_screen, shows
from tests.system.deployment.test_rollout import version_of
from tests.system.fleet.test_hub import Managed
from tests.system.rig import deploy, scaler_bundle

pytestmark = pytest.mark.full


@contextmanager
def paused(process):
    process.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.process.send_signal(signal.SIGCONT)


def is_on_first_screens(browser, selector, *texts):
    screens = (first_screen(browser, selector, size) for size in (PHONE, LAPTOP))
    return all(text.replace("`", "") in screen for screen in screens for text in texts)


def test_a_rejection_and_a_dead_device_stay_marked_until_they_are_over(browser, rig, agent):
    other = rig.device("cam-10")
    good = host_tools.deploy(rig.bundle(2), devices=["cam-1", "cam-10"], timeout=300).version
    with host_tools.open_dashboard(port=0) as dashboard:
        browser.open(dashboard.url)
        shows(browser, ".tiles", "Need attention0")
        refused = host_tools.deploy(rig.bundle(3), devices=["cam-1"], require="tensorrt")
        other.kill()
        shows(browser, ".attention", "2 devices need attention")
        rejected = f"Rejectedscaler {refused.version} on cam-1", refused.devices[0].reason
        assert is_on_first_screens(browser, ".alerts li", *rejected, "Offlinecam-10")
        assert browser.texts("a.device") == ["cam-1", "cam-10"]
        assert cell(browser, "cam-10", "state") == "Offline"

        deploy(rig.bundle(2, name="second"))
        shows(browser, ".tiles", "Serving second")
        assert cell(browser, "cam-1", "state") == "Rejected: scaler"
        assert is_on_first_screens(browser, ".alerts li", *rejected)

        browser.open(f"{dashboard.url}#device=cam-1&model=scaler")
        shows(browser, ".given", f"Rejected{refused.version} was sent")
        served = f'.card[data-key="scaler {good}"] header .badge'
        assert browser.text(served) == "Serving"
        shows(browser, ".timeline", f"Rejected {refused.version}")

        browser.press("ESCAPE")
        browser.press("/", "DOWN")
        deploy(rig.bundle(4))
        eventually(lambda: browser.texts("a.device") == ["cam-10", "cam-1"])
        assert browser.value_of("document.activeElement.textContent") == "cam-1"
        other.start()
        shows(browser, ".tiles", "Need attention0")
        assert browser.texts(".attention") == []
        assert browser.errors() == []


def test_a_stopped_first_rollout_is_marked_until_the_model_is_removed(browser, rig):
    devices, bad = rig.simulate(2), rig.bundle(2)
    devices.keep_calling(bad_version=version_of(bad))
    stopped = host_tools.deploy(bad, devices=devices.names, canary=1, soak=100, timeout=200)
    assert stopped.rollout.state == "stopped"
    with host_tools.open_dashboard(port=0) as dashboard:
        browser.open(dashboard.url)
        shows(browser, ".alerts", "Rollout stopped")
        assert host_tools.remove("scaler", confirm=True).succeeded
        shows(browser, ".tiles", "Need attention0")


def test_a_device_hub_or_broker_that_falls_silent_is_named(browser, rig, agent, monkeypatch):
    monkeypatch.setattr("host_tools.dashboard.asking.FIRST_PAUSE_SECONDS", 0.5)
    monkeypatch.setattr("host_tools.dashboard.asking.ANSWER_SECONDS", 1)
    monkeypatch.setattr("host_tools.dashboard.pulse._HUB_SECONDS", 3)
    with Hub(rig.folder) as hub, host_tools.open_dashboard(port=0) as dashboard:
        browser.open(dashboard.url)
        shows(browser, ".connection", "Connected")
        with paused(agent), paused(hub):
            shows(browser, ".alerts", "Not answering")
            shows(browser, ".notices", "The fleet's hub does not answer")
        clears(browser, "#page", "Not answering")
        shows(browser, ".connection", "Connected")

        with paused(rig.mosquitto):
            shows(browser, ".notices", f"broker at {rig.mosquitto.broker.url}: it does not answer")
            assert is_on_first_screens(browser, ".notices p", "it does not answer")
            assert browser.text(".connection") == "Out of date"
            assert "online" not in browser.text(".heading")
        shows(browser, ".connection", "Connected")
        hub.stop()
        shows(browser, ".notices", "The fleet's hub has stopped")
        rig.mosquitto.stop()
        shows(browser, ".notices", f"broker at {rig.mosquitto.broker.url}: Connection refused")
        rig.mosquitto.start()
        clears(browser, ".notices", "broker")
        assert browser.errors() == []


def test_a_watch_key_sees_a_canary_stopped_through_a_hub_over_tls(browser, tmp_path, monkeypatch):
    with Managed(tmp_path) as managed:
        add_key("viewer", key := tmp_path / "viewer.key", watch=True)
        names = ["cam-1", "cam-2"]
        agents = [managed.agent(managed.enrol(name)).wait_until_connected() for name in names]
        host_tools.deploy(scaler_bundle(tmp_path, 2, target="rpi"), devices=names, timeout=300)
        with Dashboard(tmp_path, EDGE_HOME=tmp_path / "viewer", EDGE_KEY_FILE=key) as dashboard:
            browser.open(dashboard.url)
            shows(browser, ".headline", "2 of 2 devices active")
            assert "mqtts://" in browser.text(".where")
            assert "Without a deploy key" in browser.text("main")
            assert cell(browser, "cam-1", "age").startswith("up to ")

            bad = scaler_bundle(tmp_path, 2, target="rpi", variants=nan_on_negatives(2))
            with ThreadPoolExecutor(1) as pool:
                staged = {
                    "devices": names,
                    "canary": 1,
                    "soak": 200,
                    "timeout": 300,
                    "confirm": True,
                }
                rollout = pool.submit(host_tools.deploy, bad, **staged)
                switched = partial(filter, lambda each: each.store.pointer("scaler").previous)
                eventually(lambda: any(switched(agents)) or (rollout.done() and rollout.result()))
                [canary] = switched(agents)
                monkeypatch.setenv("EDGE_STORE", canary.config.store)
                model = sdk.load("scaler")
                eventually(lambda: model.infer(NEGATIVE) is not None and rollout.done())
            result = rollout.result()
            assert result.rollout.state == "stopped"
            line = f"Rollout stoppedscaler on {canary.config.name}"
            shows(browser, ".alerts", line)
            assert is_on_first_screens(browser, ".alerts li", line, "gave NaN")
            shows(browser, ".timeline", "Rolled back to")
            assert "Stopped after 1 device." in browser.text(".headline")
            # The first deployment was made before this home existed, and the hub has it on record.
            browser.click("Show earlier events")
            shows(browser, ".timeline", "for cam-1, cam-2, by the key owner")
            assert f"Deployment of {result.version}" in browser.text(".timeline")
            assert "this computer" not in browser.text('[data-key="Timeline"]')

            managed.hub.stop()
            shows(browser, ".notices", "Cannot use the hub and its broker")
            assert line in browser.text(".alerts")
            assert browser.errors() == []
