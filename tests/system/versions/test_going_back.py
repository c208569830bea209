"""`edge versions` and `edge rollback --to`, with real and simulated devices."""

import os
import shutil

import pytest

import host_tools
from host_tools.fleet.home import Fleet
from host_tools.fleet.order_store import read_orders
from host_tools.retention.finding import find_version
from sdk.errors import InputError, ModelNotFoundError
from tests.blob_servers import WebStore
from tests.processes import Hub, eventually
from tests.release_bundles import make_release
from tests.released import as_released
from tests.system.ci_job import become_ci_job
from tests.system.rig import factor_served, scaler_bundle
from tests.tools import edge, edge_json

WEIGHTS = os.urandom(100_000)


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    for name in ("_FIRST_ANSWER_SECONDS", "_SILENCE_SECONDS"):
        monkeypatch.setattr(f"host_tools.connection.hub.client.{name}", 90)


def deploy_each(rig, factors, target="rpi", **options):
    bundles = (rig.bundle(each, target=target, padding=WEIGHTS) for each in factors)
    return [host_tools.deploy(each, confirm=True, **options).version for each in bundles]


def running(devices):
    return {version[:8] for version in devices.versions().values()}


def test_a_fleet_of_two_targets_goes_back_three_versions_with_that_versions_options(rig):
    pis, jetsons = rig.simulate(2, target="rpi"), rig.simulate(1, target="jetson", prefix="j")
    [first] = deploy_each(rig, [1], max_threads=1, max_latency_ms=5000)
    later, [theirs] = deploy_each(rig, [2, 3, 4]), deploy_each(rig, [5], "jetson")
    [shadow] = deploy_each(rig, [6], shadow=True)
    listed = host_tools.versions("scaler").versions
    assert [each.version for each in listed] == [shadow, theirs, *later[::-1], first]
    assert [each.devices for each in listed] == [0, 1, 2, 0, 0, 0]
    assert (listed[-1].key, listed[-1].targets, listed[-1].kept) == ("owner", ("rpi",), ("host",))

    with pytest.raises(InputError, match="Add --yes"):
        host_tools.rollback("scaler", to=first)
    with pytest.raises(InputError, match="deployed to rpi devices, and not to jetson"):
        host_tools.rollback("scaler", to=first, devices=jetsons.names)
    with pytest.raises(InputError, match="not a version"):
        host_tools.rollback("scaler", to="")
    with pytest.raises(ModelNotFoundError, match="no version that begins with 000000"):
        host_tools.rollback("scaler", to="000000")
    with pytest.raises(InputError, match="several versions"):
        find_version("scaler")

    back = host_tools.rollback("scaler", to=first[:6].upper(), confirm=True)
    assert back.succeeded and back.shadows == tuple(pis.names)
    assert "nothing changes on jetson" in back.notes[0]
    assert (running(pis), running(jetsons)) == ({first}, {theirs})
    orders = {it.target: it.given.entry for it in read_orders(rig.fleet) if it.given.entry.version}
    assert {target: it.version[:8] for target, it in orders.items()} == {
        "rpi": first,
        "jetson": theirs,
    }
    assert (orders["rpi"].max_threads, orders["rpi"].max_latency_ms) == (1, 5000)

    assert host_tools.rollback("scaler", to=first, confirm=True).already_back == 2
    assert host_tools.rollback("scaler", target="rpi", confirm=True).already_back == 2
    assert host_tools.rollback("scaler", to=later[-1], confirm=True).succeeded
    assert running(pis) == {later[-1]}


@pytest.mark.parametrize("place", ["blobs", pytest.param("hub", marks=pytest.mark.full)])
def test_a_fresh_ci_home_takes_an_offline_device_back(rig, monkeypatch, place):
    if place == "hub":
        rig.enter_context(Hub(rig.folder))
    else:
        host_tools.init(blobs=rig.enter_context(WebStore()).url)
    devices = rig.simulate(2, target="rpi")
    [first], _ = deploy_each(rig, [1], max_threads=1), deploy_each(rig, [2, 3, 4])
    devices.stop(devices.names[1:])
    become_ci_job(rig, monkeypatch)

    oldest = host_tools.versions("scaler").versions[-1]
    assert (oldest.version, oldest.key, oldest.kept) == (first, "owner", (place,))
    back = host_tools.rollback("scaler", to=first, min_active=1, confirm=True)
    assert ([each.state for each in back.devices], back.notes) == (["active", "pending"], ())
    assert back.devices[0].bytes_received < len(WEIGHTS) / 5, "it was no delta"
    devices.start(devices.names[1:])
    eventually(lambda: running(devices) == {first})
    assert read_orders(Fleet.open())[0].given.entry.max_threads == 1

    shutil.rmtree(os.environ["EDGE_HOME"])
    assert find_version(f"scaler@{first}").release.version == oldest.digest


@pytest.mark.full
def test_the_local_device_goes_back_across_an_interface_change_only_when_allowed(tmp_path):
    bundles = [scaler_bundle(tmp_path, 1, input_name="old")]
    bundles += [scaler_bundle(tmp_path, each) for each in (2, 3)]
    first, *_ = (host_tools.deploy(it, allow_interface_change=True).version for it in bundles)
    assert edge_json("versions", "scaler")["versions"][2]["version"] == first
    assert "would break apps" in edge("rollback", "scaler", "--to", first, status=1).stdout
    assert factor_served() == 3
    edge("rollback", "scaler", "--to", first, "--allow-interface-change")
    assert factor_served() == 1


@pytest.mark.full
def test_an_old_agent_goes_back_and_an_old_hub_is_named(rig, monkeypatch):
    rig.enter_context(as_released(Hub(rig.folder)))
    agent = as_released(rig.enrol(target="rpi")).start().wait_until_connected()
    monkeypatch.setenv("EDGE_STORE", agent.config.store)
    first, *_ = deploy_each(rig, [1, 2, 3])
    assert "hub is too old" in host_tools.versions("scaler").notes[0]
    assert host_tools.rollback("scaler", to=first).succeeded
    assert factor_served() == 1
    assert "The hub is not pruned. The hub is too old" in edge("prune", "--yes", status=1).stdout


def test_a_fresh_homes_rollback_to_a_held_version_tells_later_devices_where_it_is(rig, monkeypatch):
    host_tools.init(blobs=(store := rig.enter_context(WebStore())).url)
    rig.simulate(1, target="rpi")
    first, _ = deploy_each(rig, [1, 2])
    become_ci_job(rig, monkeypatch)
    assert host_tools.rollback("scaler", to=first, confirm=True).succeeded
    order = read_orders(Fleet.open())[0].given.entry
    assert order.version[:8] == first and order.catalog.sha256 in store.files


@pytest.mark.full
def test_only_the_last_updates_additions_are_taken_away_unasked(tmp_path):
    history = ({"det": 1, "rec": 1}, {"det": 1, "rec": 1, "cls": 1}, {"det": 1, "rec": 1, "cls": 2})
    bundles = (scaler_bundle(tmp_path, each, make=make_release) for each in history)
    first, *_ = (host_tools.deploy(each).version for each in bundles)
    [refused] = host_tools.rollback("ocr", to=first).devices
    assert refused.state == "rejected" and "model cls is gone" in refused.reason
    assert host_tools.rollback("ocr", to=first, allow_interface_change=True).succeeded
