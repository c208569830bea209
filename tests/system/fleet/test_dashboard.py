"""The page in Chromium, with a real hub and agents. Devices named sim-* are simulated."""

import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

import host_tools
import sdk
from host_tools.fleet.devices import Device, register_all
from host_tools.fleet.history import open_history
from host_tools.fleet.sync import sync
from sdk.base.process import python_command
from sdk.bundle.signing import SigningKey
from sdk.hardware.board import Board
from sdk.metrics import Figures
from sdk.protocol.messages import Installed, Report, ReportedModel
from sdk.store.race_results import Candidate, Race
from tests.browser import chromium
from tests.bundles import X, scaler
from tests.processes import Hub, Process, eventually
from tests.system.rig import scaler_bundle

pytestmark = pytest.mark.full
MARKUP = '<img src="x" onerror="document.title=1"><b>bold</b>'


class Dashboard(Process):
    def __init__(self, folder, home=None):
        command = python_command("host_tools.cli.main", "dashboard", "--json", "--port", "0")
        # Tests that a shell runs in the background ignore Ctrl-C, and so would their children.
        command[2] = f"import signal as s; s.signal(s.SIGINT, s.default_int_handler); {command[2]}"
        super().__init__(command, folder / "dashboard.log", home and {"EDGE_HOME": str(home)})

    def start(self):
        self.log_path.unlink(missing_ok=True)
        super().start()
        self.url = json.loads(eventually(lambda: re.search(r"\{.*\}", self.log, re.S))[0])["url"]
        self.command[-1] = self.url.rpartition(":")[2].strip("/")  # For a restart.
        return self


@pytest.fixture(scope="module")
def shared_browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("browser")) as started:
        yield started


@pytest.fixture
def browser(shared_browser):
    shared_browser.open("about:blank")
    shared_browser.errors()
    return shared_browser


def shows(browser, selector, text):
    try:
        eventually(lambda: text in browser.text(selector), 60)
    except AssertionError:
        pytest.fail(f"{selector} never showed {text!r}. The page has: {browser.text()}")


def test_from_an_empty_home_to_the_local_device_and_a_lost_connection(browser, tmp_path):
    with Dashboard(tmp_path) as dashboard:
        browser.open(dashboard.url)
        shows(browser, "h1", "No devices yet")
        variants = {"onnx-fp32": scaler(2), "onnx-int8": scaler(3)}
        deployment = host_tools.deploy(scaler_bundle(tmp_path, 2, variants=variants))
        shows(browser, "h2", f"scaler {deployment.version}")
        assert browser.text("h1") == "local"
        assert "onnx-fp32" in browser.text(".race .winner")
        assert "inaccurate" in browser.texts(".race .badge")
        assert browser.value_of("document.querySelector('.winner .bar').offsetWidth") > 20
        assert browser.errors() == []

        dashboard.stop(signal.SIGINT)
        assert dashboard.process.returncode == 0, dashboard.log
        shows(browser, ".notices", "The connection is lost")
        assert browser.text("h1") == "local"
        dashboard.start()
        shows(browser, ".connection", "Live")


def test_on_a_hub_s_server_it_follows_a_rollout_and_live_calls(browser, rig, agent):
    others = rig.simulate(9)
    sync(rig.fleet)
    with Hub(rig.folder) as hub, Dashboard(rig.folder, hub.data) as dashboard:
        assert not (hub.data / "keys" / "deploy.key").exists()
        browser.open(dashboard.url, scheme="dark")
        shows(browser, ".tile", "Online10of 10 devices")
        everyone = {"devices": ["cam-1", *others.names], "timeout": 300}
        host_tools.deploy(rig.bundle(2), **everyone)
        shows(browser, ".headline", "10 of 10 devices active")

        with ThreadPoolExecutor(1) as pool:
            staged = {"devices": others.names, "canary": 2, "soak": 0, "timeout": 100}
            rollout = pool.submit(host_tools.deploy, rig.bundle(3), **staged)
            shows(browser, ".waves", "Wave 12 of 2")
            shows(browser, ".legend", "Not given this version 8")
            others.keep_calling(count=100)
            shows(browser, ".waves", "Everyone else")
        shows(browser, ".versions", rollout.result().version)

        browser.press("/", "cam", "ENTER")
        shows(browser, "h1", "cam-1")
        model = sdk.load("scaler", follow=False)
        for _ in range(7):
            model.infer(X)
        eventually(lambda: host_tools.status(devices=["cam-1"]).devices[0].models[0].figures.calls)
        eventually(lambda: browser.texts(".plot .point"))
        browser.press("ESCAPE")
        shows(browser, "h1", "Fleet")
        assert browser.value_of("document.activeElement.textContent") == "cam-1"

        agent.kill()
        shows(browser, "td.link", "offline")
        rig.mosquitto.stop()
        shows(browser, ".notices", "The fleet cannot be followed")
        rig.mosquitto.start()
        shows(browser, ".connection", "Live")
        assert browser.errors() == []


def test_with_a_key_it_asks_the_device_on_view_for_its_figures(browser, rig):
    devices = rig.simulate(1, prefix="cam")
    host_tools.deploy(rig.bundle(2), devices=devices.names)
    devices.call(count=123)
    with Dashboard(rig.folder) as dashboard:
        browser.open(dashboard.url)
        shows(browser, ".metrics", "Calls123")


def test_each_member_of_a_release_has_its_own_view(browser, rig):
    devices = [Device(f"cam-{number}", SigningKey().public, "rpi", {}) for number in range(3)]
    register_all(rig.fleet, devices)
    with open_history(rig.fleet) as history:
        for number, device in enumerate(devices):
            members, parts = {}, {}
            for name, ms in (("det", 40.0 + number), ("rec", 7.0)):
                winner = Candidate(variant=f"{name}-int8", p50_ms=ms, verdict="selected")
                members[name] = Installed("b" * 64, race=Race((winner,)))
                parts[name] = Figures(version="b" * 64, health="healthy", calls=5, p50_ms=2 * ms)
            figures = Figures(version="a" * 64, health="healthy", calls=10, members=parts)
            active = Installed("a" * 64, members=members)
            model = ReportedModel(state="active", active=active, figures=figures)
            report = Report((1, 1), "1", Board(model="Pi"), models={"ocr": model})
            history.keep_report(device, report, online=True)
    with Dashboard(rig.folder) as dashboard:
        browser.open(dashboard.url)
        shows(browser, ".members", "ocr/detdet-int841 ms82 ms15")
        assert browser.texts("td.variant") == ["2 models"] * 3
        browser.click("ocr/rec")
        shows(browser, ".versions", "aaaaaaaa")
        shows(browser, ".versions", "14 ms")
        browser.click("cam-1")
        shows(browser, ".race .winner", "rec-int8")
        assert browser.errors() == []


def record_devices(fleet, count):
    """Devices that have reported once. The seventh sent markup wherever it could."""
    devices = [
        Device(f"cam-{number}", SigningKey().public, "rpi", {"site": f"s{number % 10}"})
        for number in range(count)
    ]
    register_all(fleet, devices)
    with open_history(fleet) as history, history.batch():
        for number, device in enumerate(devices):
            text = MARKUP if number == 7 else "onnx-int8"
            winner = Candidate(variant=text, p50_ms=10 + number / 100, verdict="selected")
            race = Race((winner, Candidate(variant=text, verdict=text, reason=text)))
            model = ReportedModel(state="active", active=Installed("a" * 64, race=race))
            if number == 7:
                model = replace(model, state=text, reason=text, problem=text)
            report = Report((1, 1), text, Board(model=text), models={"scaler": model})
            history.keep_report(device, report, online=True)


def test_a_thousand_devices_can_be_searched_and_their_text_stays_text(browser, rig):
    record_devices(rig.fleet, 1000)
    with Dashboard(rig.folder) as dashboard:
        browser.open(dashboard.url)
        shows(browser, ".tools", "Offline 1,000")
        assert browser.texts("a.device")[:3] == ["cam-7", "cam-0", "cam-1"]
        assert len(browser.texts("a.device")) == 50
        browser.click("Race")
        eventually(lambda: browser.texts("a.device")[0] == "cam-999")
        browser.press("/", "site=s3 cam-99")
        assert browser.texts("a.device") == ["cam-993"]

        for view in ("show=attention", "device=cam-7"):
            browser.open(f"{dashboard.url}#{view}", width=360)
            shows(browser, ".remark, .race", MARKUP)
            assert browser.texts("main img, main b") == []
            assert browser.value_of("document.documentElement.scrollWidth") <= 360
        assert browser.errors() == []
