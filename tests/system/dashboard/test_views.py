"""The page in Chromium, with a real hub and agents. Devices named sim-* are simulated."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

import host_tools
import sdk
from host_tools.fleet.devices import Device, SshAccess, register_all
from host_tools.fleet.history import open_history
from host_tools.fleet.sync import sync
from sdk.base.paths import local_config
from sdk.base.process import python_command
from sdk.bundle.signing import SigningKey
from sdk.hardware.board import Board
from sdk.metrics import Figures
from sdk.protocol.messages import Installed, Report, ReportedModel
from sdk.store.race_results import Candidate, Race
from tests.bundles import X, scaler
from tests.processes import Hub, Process, eventually
from tests.system.dashboard.page import LAPTOP, PHONE, Dashboard, first_screen, shows
from tests.system.rig import scaler_bundle

pytestmark = pytest.mark.full
MARKUP = '<img src="x" onerror="document.title=1"><b>bold</b>'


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
        shows(browser, "main", "No agent runs on local")
        model = sdk.load("scaler", follow=False)
        run = python_command("agent.cli", "run", "--config", str(local_config()))
        with Process(run, tmp_path / "agent.log"):
            shows(browser, ".heading", "online")
            eventually(lambda: model.infer(X).any() and "Calls0" not in browser.text(".metrics"))
            assert "No agent runs on local" not in browser.text("main")
        shows(browser, ".timeline", f"Switched to {deployment.version}")
        assert browser.errors() == []

        dashboard.stop(signal.SIGINT)
        assert dashboard.process.returncode == 0, dashboard.log
        shows(browser, ".notices", "The connection is lost")
        assert browser.text("h1") == "local"
        dashboard.start()
        shows(browser, ".connection", "This computer only")


def test_on_a_hub_s_server_it_follows_a_rollout_and_live_calls(browser, rig, agent):
    others = rig.simulate(9)
    sync(rig.fleet)
    with Hub(rig.folder) as hub, Dashboard(rig.folder, EDGE_HOME=hub.data) as dashboard:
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
        assert browser.errors() == []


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


def test_what_is_not_heard_or_cannot_be_drawn_never_looks_well(browser, rig):
    tunnel = SshAccess("localhost", 1883)
    devices = [Device(f"cam-{n}", SigningKey().public, "rpi", {}, tunnel) for n in (1, 2)]
    register_all(rig.fleet, devices)
    with open_history(rig.fleet) as history:
        for device in devices:
            models = {"m": ReportedModel(state="active", active=Installed("a" * 64))}
            history.keep_report(device, Report((1, 1), "1", Board(), models=models), online=True)
    with host_tools.open_dashboard(port=0) as dashboard:
        browser.open(f"{dashboard.url}#device=cam-1")
        shows(browser, "main", "Served when last seen")
        browser.press("ESCAPE")
        shows(browser, "td.state", "Was active")
        assert browser.texts("main .badge.good") == []
        browser.value_of("Object.groupBy = null")
        shows(browser, "main", "This view cannot be drawn")
        assert browser.texts(".tiles") == []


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
            tied = Candidate(variant="onnx-fp32", p50_ms=9.99, verdict="slower", reason="tied")
            race = Race((winner, Candidate(variant=text, verdict=text, reason=text), tied))
            model = ReportedModel(state="active", active=Installed("a" * 64, race=race))
            if number == 7:
                model = replace(model, state=text, reason=text, problem=text)
            free = 10**10 if number % 10 else 10**6 + 10**4 * number
            models = {"scaler": model}
            report = Report((1, 1), text, Board(model=text), models=models, free_disk=free)
            history.keep_report(device, report, online=True)


def test_a_thousand_devices_can_be_searched_and_their_text_stays_text(browser, rig):
    record_devices(rig.fleet, 1000)
    with Dashboard(rig.folder) as dashboard:
        browser.open(dashboard.url)
        shows(browser, ".tools", "Offline 1,000")
        for size in (PHONE, LAPTOP):
            lines = first_screen(browser, ".alerts li", size)
            assert "Offlinecam-0, cam-1, cam-2, cam-3 and 996 more" in lines
            assert "Low diskcam-0, cam-10, cam-20, cam-30 and 96 moreOnly 1" in lines
        assert browser.texts("a.device")[:3] == ["cam-7", "cam-0", "cam-1"]
        assert len(browser.texts("a.device")) == 50
        browser.press("/", "DOWN", "DOWN")
        browser.value_of("location.hash = 'sort=race'")
        eventually(lambda: browser.texts("a.device")[0] == "cam-999")
        assert browser.value_of("document.activeElement.textContent") == "cam-0"
        browser.press("/", "cam-1", "ENTER")  # The order would put cam-199 first.
        eventually(lambda: browser.text("h1") == "cam-1")
        shows(browser, ".race", "tied")
        assert "slower" not in browser.texts(".race .badge")
        browser.press("ESCAPE")
        shows(browser, "h1", "Fleet")
        browser.press("/", "site=s3 cam-99")
        assert browser.texts("a.device") == ["cam-993"]

        for view in ("show=attention", "device=cam-7"):
            browser.open(f"{dashboard.url}#{view}", width=360)
            shows(browser, ".why, .race", MARKUP)
            assert browser.texts("main img, main b") == []
            assert browser.value_of("document.documentElement.scrollWidth") <= 360
        assert browser.errors() == []
