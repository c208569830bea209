"""`edge apply`, through Mosquitto to simulated devices."""

import pytest

import host_tools
from host_tools.cli.app import run
from host_tools.fleet.devices import Device
from host_tools.fleet.home import Fleet
from host_tools.fleet.order_store import read_orders
from host_tools.fleet.standing_orders import standing_entries
from host_tools.fleet.sync import sync
from sdk.errors import InputError
from tests.blob_servers import WebStore
from tests.processes import Hub, eventually
from tests.system.ci_job import become_ci_job
from tests.system.planning.fleet_files import (
    NORTH,
    SOUTH,
    actions,
    fresh_home,
    signed_by_hosts,
    version_of,
    write,
)

RPI = {"target": "rpi"}
WAVES = {"canary": 1, "soak": 0.5, "min-calls": 20, "timeout": 120}


def two_sites(rig, north=1, south=1):
    return rig.simulate(north + south, target="rpi", tags=lambda n: NORTH if n <= north else SOUTH)


def tagged(rig, factor):
    """A bundle with --meta, which its entries carry and the file does not."""
    return rig.bundle(factor, target="rpi", metadata={"run": str(factor)})


def newcomer_gets(tags):
    sync(fleet := Fleet.open())
    given = standing_entries(read_orders(fleet), Device("new", "k", "rpi", tags))
    return {each.model: each.version for each in given}


def repeated(rig, path, **options):
    """Apply the file again, which must sign nothing, and return the result."""
    before = signed_by_hosts(rig)
    again = host_tools.apply(path, **options)
    assert not again.plan.would_change and signed_by_hosts(rig) == before
    return again


@pytest.mark.parametrize(
    "source", ["blobs", *(pytest.param(it, marks=pytest.mark.full) for it in ("hub", "host"))]
)
def test_ci_applies_once_with_a_device_offline_and_then_signs_nothing(rig, monkeypatch, source):
    store = rig.enter_context(WebStore())
    if source == "blobs":
        host_tools.init(blobs=store.url)
    fleet = two_sites(rig, south=2)
    north, south, away = fleet.names
    if source == "hub":
        rig.enter_context(Hub(rig.folder))
    fleet.stop([away])
    a, b = (tagged(rig, factor) for factor in (2, 3))
    path = write(rig, (a, {"tags": NORTH}), (b, {"tags": SOUTH, "min-active": 1}))
    become_ci_job(rig, monkeypatch)
    if source == "hub":  # It hands the new key to each device, which is not the plan's doing.
        eventually(lambda: sum(it.endswith("/desired") for it in signed_by_hosts(rig)) == 3)

    before = signed_by_hosts(rig), dict(store.files)
    plan = host_tools.plan(path)
    assert actions(plan.changes) == {(name, "scaler"): "install" for name in fleet.names}
    assert [each.online for each in plan.changes] == [True, True, False]
    assert (signed_by_hosts(rig), store.files) == before

    applied = host_tools.apply(path)
    assert applied.succeeded and applied.plan == plan
    assert fleet.versions() == {north: version_of(a), south: version_of(b), away: None}
    assert newcomer_gets(SOUTH) == {"scaler": version_of(b)}

    fresh_home(rig, monkeypatch)
    store.requests.clear()
    again = repeated(rig, path)
    assert again.succeeded and actions(again.plan.unsettled) == {(away, "scaler"): "waiting"}
    assert not store.requests

    fleet.start([away])
    fresh_home(rig, monkeypatch)
    assert host_tools.apply(path, retry=source != "host").succeeded
    assert fleet.versions()[away] == version_of(b)


def test_a_rejection_is_shown_each_time_and_tried_again_only_with_other_options(rig, capsys):
    fleet = two_sites(rig)
    north, south = fleet.names
    a, breaking = rig.bundle(2, target="rpi"), rig.bundle(3, target="rpi", input_name="z")
    assert host_tools.deploy(a, confirm=True).succeeded
    assert host_tools.deploy(a, name="old", confirm=True).succeeded
    path = write(rig, (breaking, {"tags": NORTH}), (a, {"tags": SOUTH, "max-threads": 1}))

    first = host_tools.apply(path, prune=True)
    update, options, *_ = first.plan.changes
    assert "will reject it" in update.reason and "`allow-interface-change`" in update.reason
    assert (options.reason, options.bytes_to_send) == ("max-threads goes from none to 1.", 0)
    assert [each.succeeded for each in first.tables] == [False, True]
    assert [name for name, held in fleet.versions("old").items() if held] == [north]
    assert fleet.active()[south].max_threads == 1

    again = repeated(rig, path, prune=True)
    assert actions(again.plan.unsettled) == {
        (north, "scaler"): "failed",
        (north, "old"): "held_back",
    }
    assert (run(["plan", str(path)]), run(["apply", str(path)])) == (0, 1)
    said = capsys.readouterr().out
    assert said.count("It would break apps") == 2 and "does not match on 1 device" in said
    assert actions(host_tools.plan(path, retry=True).changes) == {(north, "scaler"): "retry"}

    write(rig, (breaking, {"tags": NORTH, "allow-interface-change": True}))
    assert host_tools.apply(path).succeeded
    assert fleet.versions() == {north: version_of(breaking), south: version_of(a)}


def test_prune_leaves_a_renamed_model_until_its_successor_is_installed(rig):
    fleet = two_sites(rig)
    here, away = fleet.names
    bundle = tagged(rig, 2)
    assert host_tools.apply(write(rig, (bundle, RPI))).succeeded
    fleet.stop([away])

    path = write(rig, (bundle, {**RPI, "name": "new", "min-active": 1}))
    applied = host_tools.apply(path, prune=True)
    assert {it.name: it.state for it in applied.pruned[0].devices} == {
        here: "removed",
        away: "held_back",
    }
    assert actions(applied.plan.unsettled) == {(away, "scaler"): "held_back"}
    assert repeated(rig, path, prune=True).pruned[0].devices[0].state == "held_back"

    fleet.start([away])
    assert host_tools.apply(path, prune=True).succeeded
    assert (fleet.versions()[away], fleet.versions("new")[away]) == (None, version_of(bundle))


@pytest.mark.full
def test_a_detached_table_serves_a_device_that_cannot_read_the_store_and_fails_once_refused(rig):
    store = rig.enter_context(WebStore())
    host_tools.init(blobs=store.url)
    fleet = rig.simulate(1, target="rpi")
    [name] = fleet.names
    a, breaking = rig.bundle(2, target="rpi"), rig.bundle(3, target="rpi", input_name="z")
    fleet.stop()
    assert host_tools.apply(write(rig, (a, {**RPI, "detach": True}))).succeeded
    store.files.clear()
    fleet.start()
    path = write(rig, (a, RPI))
    eventually(lambda: host_tools.plan(path).would_change, timeout=120)
    assert host_tools.apply(path).succeeded and fleet.versions()[name] == version_of(a)

    write(rig, (breaking, {**RPI, "detach": True}))
    host_tools.apply(path)
    eventually(lambda: [it.action for it in host_tools.plan(path).unsettled] == ["failed"])
    assert not repeated(rig, path).succeeded


def test_a_stopped_rollout_holds_back_its_version_and_an_interrupted_one_resumes(rig, monkeypatch):
    fleet = two_sites(rig, north=2)
    good, bad, better = (tagged(rig, factor) for factor in (2, 3, 4))
    assert host_tools.deploy(good, confirm=True).succeeded
    fleet.keep_calling(bad_version=version_of(bad))
    become_ci_job(rig, monkeypatch)

    path = write(rig, (bad, {"tags": NORTH, **WAVES}), (bad, RPI))
    first, second = host_tools.apply(path).tables
    assert (first.rollout.state, second.devices[0].state) == ("stopped", "held_back")
    fresh_home(rig, monkeypatch)
    again = repeated(rig, path, prune=True)
    assert sorted(actions(again.plan.unsettled).values()) == ["failed", "held_back", "held_back"]
    assert not again.succeeded
    assert {*fleet.versions().values(), newcomer_gets(NORTH)["scaler"]} == {version_of(good)}

    def interrupt(said):
        if "watching the health" in said:
            raise KeyboardInterrupt

    write(rig, (better, {"tags": NORTH, **WAVES}), (better, RPI))
    with pytest.raises(KeyboardInterrupt):
        host_tools.apply(path, progress=interrupt)
    fresh_home(rig, monkeypatch)
    resumed = host_tools.apply(path)
    assert sorted(actions(resumed.plan.changes).values()) == ["resume", "update", "update"]
    assert resumed.succeeded and resumed.tables[0].rollout.resumed
    assert {*fleet.versions().values(), newcomer_gets({})["scaler"]} == {version_of(better)}
    fresh_home(rig, monkeypatch)
    assert repeated(rig, path).succeeded


@pytest.mark.full
def test_apply_does_not_undo_an_operators_rollback_unless_told_to(rig):
    fleet = two_sites(rig)
    good, bad = (tagged(rig, factor) for factor in (2, 3))
    for bundle in (good, bad):
        path = write(rig, (bundle, RPI))
        assert host_tools.apply(path).succeeded
    assert host_tools.rollback("scaler", confirm=True).succeeded

    [table] = repeated(rig, path).tables
    assert [each.state for each in table.devices] == ["rolled_back"] * 2
    assert newcomer_gets({}) == {"scaler": version_of(good)}
    assert host_tools.apply(path, retry=True).succeeded
    assert set(fleet.versions().values()) == {version_of(bad)}


def test_prune_narrows_the_orders_drops_shadows_and_asks_before_it_empties_devices(rig):
    fleet = two_sites(rig, south=2)
    north, *south = fleet.names
    a, b = (tagged(rig, factor) for factor in (2, 3))
    assert host_tools.apply(write(rig, (b, {**RPI, "shadow": True}), (a, RPI))).succeeded
    path = write(rig, (a, {"tags": NORTH}))
    assert not host_tools.plan(path).would_change

    before = signed_by_hosts(rig)
    with pytest.raises(InputError, match="would remove all their models"):
        host_tools.apply(path, prune=True)
    assert signed_by_hosts(rig) == before

    applied = host_tools.apply(path, prune=True, confirm=True)
    leaving = [(north, "scaler@shadow"), *((name, "scaler") for name in south)]
    assert actions(applied.plan.changes) == dict.fromkeys(leaving, "remove")
    assert {it.state for each in applied.pruned for it in each.devices} == {"removed"}
    assert fleet.versions() == {north: version_of(a), **dict.fromkeys(south)}
    assert (newcomer_gets(NORTH), newcomer_gets(SOUTH)) == ({"scaler": version_of(a)}, {})
    assert repeated(rig, path, prune=True).succeeded


@pytest.mark.full
def test_a_shadow_outlasts_an_update_of_its_model_and_is_promoted_without_a_download(rig):
    fleet = rig.simulate(1, target="rpi")
    [name] = fleet.names
    a, b, c = (tagged(rig, factor) for factor in (2, 3, 4))
    for model in (a, b):
        path = write(rig, (c, {**RPI, "shadow": True}), (model, RPI))
        applied = host_tools.apply(path)
        assert [each.devices[0].state for each in applied.tables] == ["shadow", "active"]
        assert newcomer_gets({}) == {"scaler": version_of(model), "scaler@shadow": version_of(c)}
        assert repeated(rig, path, prune=True).plan.unchanged == 2

    [update] = host_tools.plan(write(rig, (a, RPI))).changes
    assert update.reason == "This ends its shadow."
    promoted = host_tools.apply(write(rig, (c, RPI)), prune=True)
    assert promoted.succeeded and promoted.plan.bytes_to_send == 0
    assert (fleet.versions()[name], newcomer_gets({})) == (version_of(c), {"scaler": version_of(c)})
    assert repeated(rig, path, prune=True).succeeded


@pytest.mark.full
def test_orders_that_a_later_device_could_both_match_do_not_outrank_each_other_in_turn(rig):
    rig.simulate(2, target="rpi", tags=lambda n: NORTH if n == 1 else {"row": "7"})
    a, b = (tagged(rig, factor) for factor in (2, 3))
    path = write(rig, (a, {"tags": NORTH}), (b, {"tags": {"row": "7"}}))
    assert host_tools.apply(path).succeeded
    assert repeated(rig, path, prune=True).succeeded


def test_a_tag_change_gives_the_new_tags_models_and_keeps_the_old(rig, capsys):
    fleet = two_sites(rig)
    _, moving = fleet.names
    a, b = (tagged(rig, factor) for factor in (2, 3))
    path = write(rig, (a, {"tags": NORTH}), (b, {"tags": SOUTH}), (b, {"tags": SOUTH, "name": "s"}))
    assert host_tools.apply(path).succeeded

    assert run(["device", "tag", moving, "site=north", "row=7"]) == 0
    said = capsys.readouterr().out
    assert f"'scaler' {version_of(a)[:8]} is active" in said and "It keeps 's'" in said
    assert (fleet.versions()[moving], fleet.versions("s")[moving]) == tuple(map(version_of, (a, b)))

    untagged = host_tools.tag_device(moving, {"row": ""})
    assert (untagged.models, host_tools.list_devices().devices[1].tags) == ((), NORTH)
    assert run(["device", "tag", moving, "north"]) == 2


@pytest.mark.full
def test_a_table_whose_blob_store_fails_costs_its_devices_and_newcomers_nothing(rig):
    store = rig.enter_context(WebStore())
    host_tools.init(blobs=store.url)
    fleet = rig.simulate(1, target="rpi")
    old, new = (tagged(rig, factor) for factor in (2, 3))
    assert host_tools.apply(write(rig, (old, RPI))).succeeded

    store.authorization = "Basic another"
    path = write(rig, (new, {**RPI, "name": "renamed"}), (new, {"devices": ["local"]}))
    remote, local = host_tools.apply(path, prune=True).tables
    assert "401" in remote.error and local.succeeded
    assert {*fleet.versions().values(), newcomer_gets({})["scaler"]} == {version_of(old)}

    store.authorization = None
    assert host_tools.apply(path, prune=True).succeeded
    assert newcomer_gets({}) == {"renamed": version_of(new)}
    assert not host_tools.plan(path, prune=True).would_change


@pytest.mark.full
def test_a_first_version_that_was_stopped_and_one_that_fell_back_are_remembered(rig, monkeypatch):
    fleet = two_sites(rig)
    good, bad = (tagged(rig, factor) for factor in (2, 3))
    fleet.keep_calling(bad_version=version_of(bad))
    become_ci_job(rig, monkeypatch)
    path = write(rig, (bad, {**RPI, **WAVES}))
    assert host_tools.apply(path).tables[0].rollout.state == "stopped"
    fresh_home(rig, monkeypatch)
    assert sorted(actions(host_tools.plan(path).unsettled).values()) == ["failed", "held_back"]
    assert not host_tools.apply(path).plan.would_change
    assert not any(fleet.versions().values())

    assert host_tools.apply(write(rig, (good, RPI))).succeeded
    host_tools.apply(write(rig, (bad, RPI)))
    eventually(lambda: [it.action for it in host_tools.plan(path).unsettled] == ["failed"] * 2)
    fresh_home(rig, monkeypatch)
    [table] = repeated(rig, path).tables
    assert [each.state for each in table.devices] == ["rolled_back"] * 2 and not table.succeeded
