"""What `edge status` says of the versions that apps run, and of the free disk."""

import gc
import json
import shutil
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest

import host_tools
import sdk
from agent.state.store_writer import StoreWriter
from agent.usage import Usage
from host_tools.connection.session.peer import Peer
from host_tools.connection.session.session import Session
from host_tools.fleet.history import open_history
from host_tools.fleet.selection import select_devices
from host_tools.monitoring.model_status import model_statuses
from host_tools.monitoring.troubles import troubles
from sdk.bundle.manifest import short
from sdk.ipc.messages import Subject
from tests.bundles import X, install
from tests.processes import Process, eventually
from tests.released import released_root
from tests.system.rig import deploy, model_status, scaler_bundle
from tests.tools import edge


def deployed(bundle, **options):
    return host_tools.deploy(bundle, devices=["cam-1"], **options).version


def test_an_app_that_stays_on_its_version_is_flagged_until_it_catches_up(rig, agent):
    first = deployed(rig.bundle(2))
    assert model_status().app_versions == ()
    model = sdk.load("scaler")
    eventually(lambda: model_status().app_versions == (first,))

    second = deployed(rig.bundle(3))
    eventually(lambda: model_status().app_versions == (second,))  # It has made no call at all.
    assert not model_status().left_behind

    third = deployed(rig.bundle(4, input_name="renamed"), allow_interface_change=True)
    fresh = sdk.load("scaler")
    eventually(lambda: set(model_status().app_versions) == {second, third})
    shown = " ".join(edge("status").stdout.split())
    assert "active, app behind" in shown
    assert f"An app still runs {second}, and not {third}" in shown
    assert model.infer(X)[0, 0] == 3

    del model
    gc.collect()
    eventually(lambda: model_status().app_versions == (third,))
    assert short(fresh.version) == third


def test_a_device_reports_an_app_that_is_left_behind_without_being_asked(rig, monkeypatch):
    agent = rig.device(waits={"agent.usage.APP_SWITCH_SECONDS": 1, "agent.usage._LOOK_SECONDS": 0})
    monkeypatch.setenv("EDGE_STORE", agent.config.store)
    first = deployed(rig.bundle(2))
    pinned = sdk.load("scaler", follow=False)
    deploy(rig.bundle(3))
    [device] = select_devices(rig.fleet, ["cam-1"], None, {})
    with open_history(rig.fleet) as history:
        watcher = Session(rig.fleet, history, [peer := Peer(device)], read_only=True)
        with closing(watcher):
            watcher.add_route(rig.mosquitto.broker, [peer])
            watcher.start()
            assert watcher.wait(lambda: peer.report and model_statuses(peer)[0].left_behind, 60)
            assert model_statuses(peer)[0].left_behind == (first,)
            assert peer.report.free_disk > 0
            del pinned
            assert watcher.wait(lambda: not model_statuses(peer)[0].left_behind, 60)


@pytest.mark.parametrize(("calls", "reports"), [(range(0, 3600, 300), 1), ([0], 0)])
def test_an_old_app_that_rarely_calls_costs_one_report_or_none(
    tmp_path, monkeypatch, calls, reports
):
    """The update comes just after its first call. With no other call, it may well have followed."""
    old, _ = (install(tmp_path, factor) for factor in (2, 3))
    clock = SimpleNamespace(now=0, called=0, monotonic=lambda: clock.now)
    monkeypatch.setattr("agent.usage.time", clock)
    monkeypatch.setattr("agent.usage.LOW_DISK_BYTES", 0)
    usage, sent = Usage(StoreWriter(tmp_path), lambda: [(Subject("scaler", old), clock.called)]), 0
    for clock.now in range(0, 3600, 20):
        clock.called = clock.now if clock.now in calls else clock.called
        sent += usage.look()
    assert (sent, usage.app_versions()) == (reports, {"scaler": (old,)} if reports else {})


@pytest.mark.full
def test_an_app_with_the_released_sdk_counts_by_its_calls(rig, agent):
    first = deployed(rig.bundle(2))
    code = (
        f"import sys, time; sys.path[0] = {str(released_root())!r}; import numpy, sdk\n"
        "model = sdk.load('scaler')\n"
        "while True: model.infer(numpy.ones((1, 4), 'float32')); time.sleep(0.1)"
    )
    with Process([sys.executable, "-c", code], rig.folder / "app.log"):
        eventually(lambda: model_status().app_versions == (first,))
        deploy(rig.bundle(4, input_name="renamed"), allow_interface_change=True)
        assert model_status().left_behind == (first,)
    eventually(lambda: model_status().app_versions == ())


def test_apps_on_this_computer_are_known_with_no_agent(tmp_path):
    def local():
        [device] = json.loads(edge("status", "--json").stdout)["devices"]
        return device

    first = host_tools.deploy(scaler_bundle(tmp_path, 2))
    code = "import sdk, time; model = sdk.load('scaler'); time.sleep(600)"
    with Process([sys.executable, "-c", code], tmp_path / "app.log") as app:
        eventually(lambda: host_tools.status().devices[0].models[0].app_versions)
        renamed = scaler_bundle(tmp_path, 3, input_name="renamed")
        second = host_tools.deploy(renamed, allow_interface_change=True)
        device = local()
        [model] = device["models"]
        assert (model["version"], model["app_versions"]) == (second.version, [first.version])
        assert device["free_disk"] == pytest.approx(shutil.disk_usage(tmp_path).free, rel=0.2)
        app.kill()
        assert host_tools.status().devices[0].models[0].app_versions == ()


def test_a_nearly_full_disk_is_a_warning(rig, monkeypatch):
    rig.device()
    [device] = host_tools.status().devices
    assert device.free_disk == pytest.approx(shutil.disk_usage(rig.folder).free, rel=0.2)
    assert not list(troubles(device))
    monkeypatch.setattr("host_tools.monitoring.troubles.LOW_DISK_BYTES", 2 * device.free_disk)
    [(_, _, warning)] = troubles(device)
    assert "of its disk is free" in warning
