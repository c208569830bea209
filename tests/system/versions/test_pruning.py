"""`edge prune` on a host, a hub, a web server's folder and a real S3 server."""

import os
import threading

import pytest

import host_tools
from host_tools.artifacts import blob_index
from host_tools.artifacts.blob_index import INDEX, LEASE
from host_tools.fleet.blob_settings import READ_KEY, WRITE_KEY
from sdk.errors import InputError
from tests.blob_servers import WebStore
from tests.processes import Hub, eventually
from tests.release_bundles import make_release
from tests.system.ci_job import become_ci_job
from tests.system.rig import Rig
from tests.system.transfer.test_blobs import s3  # noqa: F401
from tests.system.versions.test_going_back import WEIGHTS, deploy_each, patience, running  # noqa: F401
from tests.tools import edge


@pytest.fixture
def a_day_later(monkeypatch):
    """Only the last three versions count as recent. The function ends every version's first day."""
    monkeypatch.setattr("host_tools.artifacts.retention.KEPT_VERSIONS", 3)
    monkeypatch.setattr(blob_index, "_SETTLE_SECONDS", 0.01)

    def wait():
        for module in ("retention", "version_folders"):
            monkeypatch.setattr(f"host_tools.artifacts.{module}.NEW_VERSION_SECONDS", 0)

    return wait


@pytest.fixture
def store(rig):
    started = rig.enter_context(WebStore())
    host_tools.init(blobs=started.url)
    return started


def places(pruning):
    return {each.place: each for each in pruning.places}


def every_offered_rollback_works(rig, devices, monkeypatch):
    """From a fresh home. Gives the versions."""
    become_ci_job(rig, monkeypatch)
    offered = [it.version for it in host_tools.versions("scaler").versions if "blobs" in it.kept]
    for version in offered[::-1]:
        back = host_tools.rollback("scaler", to=version, confirm=True)
        assert back.succeeded and not any(each.blob_store_unused for each in back.devices)
        assert running(devices) == {version}
    return offered


def test_a_prune_frees_only_what_nothing_needs_even_if_it_is_interrupted(
    rig, store, a_day_later, monkeypatch
):
    devices, away = rig.simulate(1, target="rpi"), rig.simulate(1, target="rpi", prefix="away")
    [held] = deploy_each(rig, [1])
    away.stop()
    [pending] = deploy_each(rig, [2], detach=True)
    later = deploy_each(rig, [3, 4, 5, 6, 7], devices=devices.names)
    store.files |= {"photo.jpg": b"mine", "f" * 64: b"also mine"}
    assert not any(each.size for each in host_tools.prune().places), "all are new"

    a_day_later()
    before, shown = dict(store.files), []
    with pytest.raises(InputError, match="Add --yes"):
        host_tools.prune(announce=shown.append)
    with pytest.raises(InputError, match="Not confirmed"):
        host_tools.prune(confirm=lambda question: False)
    assert shown == [host_tools.prune(dry_run=True)] and store.files == before
    planned = places(shown[0])
    assert planned["host"].versions == planned["blobs"].versions == tuple(sorted(later[:2]))

    store.deletions = 3
    cut = places(host_tools.prune(confirm=True))
    assert cut["host"] == planned["host"] and "Allow the write key" in cut["blobs"].problem
    kept = {each.version: each.kept for each in host_tools.versions("scaler").versions}
    assert not any(kept.get(each) for each in later[:2])
    store.deletions = float("inf")
    assert host_tools.prune(confirm=True).succeeded
    gone = before.keys() - store.files.keys()
    assert sum(len(before[name]) for name in gone) == planned["blobs"].size > 0
    assert {"photo.jpg", "f" * 64} <= store.files.keys()
    assert not any(each.size for each in host_tools.prune().places)
    with pytest.raises(InputError, match="not kept anywhere"):
        host_tools.rollback("scaler", to=later[0], devices=devices.names)

    away.start()
    eventually(lambda: running(away) == {pending})
    offered = every_offered_rollback_works(rig, devices, monkeypatch)
    assert offered == [*later[:1:-1], pending, held]


@pytest.mark.full
def test_a_prune_and_a_deployment_do_not_cross(rig, store, a_day_later):
    devices = rig.simulate(1, target="rpi")
    first, second, *_ = deploy_each(rig, [1, 2, 3, 4, 5])
    a_day_later()

    def deploy_meanwhile(question):
        return host_tools.rollback("scaler", to=first).succeeded

    done = places(host_tools.prune(confirm=deploy_meanwhile))
    assert done["host"].versions == done["blobs"].versions == (second,)

    store.files[LEASE], steps = b"a prune is deleting", []
    thread = threading.Thread(target=lambda: deploy_each(rig, [6], progress=steps.append))
    blobs = store.files.keys() - {INDEX}
    thread.start()
    try:
        eventually(lambda: any("waiting for `edge prune`" in each for each in steps))
        assert store.files.keys() - {INDEX} == blobs
    finally:
        store.files[LEASE] = b""
        thread.join()
    assert running(devices) != {first}


@pytest.mark.full
def test_another_fleets_blobs_stay_and_a_partial_view_deletes_nothing(
    rig, store, a_day_later, monkeypatch
):
    devices = rig.simulate(1, target="rpi")
    first, *_ = deploy_each(rig, [1, 2, 3, 4, 5])
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("EDGE_HOME", str(rig.folder / "other-home"))
        (rig.folder / "other").mkdir()
        other = rig.enter_context(Rig(rig.folder / "other"))
        host_tools.init(blobs=store.url)
        theirs = other.simulate(1, target="rpi")
        theirs.stop()
        assert deploy_each(other, [1], detach=True) == [first]
    a_day_later()
    devices.stop()
    before = dict(store.files)
    rig.mosquitto.kill()
    assert all("broker cannot be reached" in it.problem for it in host_tools.prune().places)
    rig.mosquitto.start()
    assert "no report of sim-0001" in places(host_tools.prune(confirm=True))["blobs"].problem
    assert store.files == before

    devices.start()
    eventually(lambda: first in places(host_tools.prune(dry_run=True))["blobs"].versions)
    assert host_tools.prune(confirm=True).succeeded and len(store.files) < len(before)
    theirs.start()
    eventually(lambda: all(theirs.versions().values()))


@pytest.mark.full
def test_a_damaged_index_stops_a_prune_but_no_deployment_and_a_dead_prunes_lease_runs_out(
    rig, store, a_day_later, monkeypatch
):
    rig.simulate(1, target="rpi")
    monkeypatch.setattr(blob_index, "_LEASE_SECONDS", 0.1)
    store.files[LEASE] = b"of a prune that was killed"
    deploy_each(rig, [1])
    assert store.files[LEASE] == b""

    store.files[INDEX] = b"{"
    deployment = host_tools.deploy(rig.bundle(2, target="rpi"))
    assert deployment.succeeded and "index was not updated" in deployment.notes[-1]
    a_day_later()
    before = dict(store.files)
    assert "malformed" in places(host_tools.prune(confirm=True))["blobs"].problem
    assert store.files == before


@pytest.mark.full
def test_what_the_kept_releases_share_with_the_first_outlasts_it(
    rig, store, a_day_later, monkeypatch
):
    devices, shared = rig.simulate(1, target="rpi"), {"factor": 9, "padding": WEIGHTS}
    options = {"target": "rpi", "make": make_release, "name": "scaler", "files": {"a.txt": b"a"}}
    bundles = [rig.bundle({"det": shared, "rec": each}, **options) for each in range(1, 6)]
    versions = [host_tools.deploy(each).version for each in bundles]
    a_day_later()
    freed = places(host_tools.prune(confirm=True))["blobs"]
    assert len(freed.versions) == 2 and 0 < freed.size < len(WEIGHTS)
    assert every_offered_rollback_works(rig, devices, monkeypatch) == versions[:1:-1]


@pytest.mark.full
def test_a_bucket_is_pruned(rig, s3, a_day_later, monkeypatch):  # noqa: F811
    monkeypatch.setenv(READ_KEY, s3.READ_KEY)
    monkeypatch.setenv(WRITE_KEY, s3.WRITE_KEY)
    host_tools.init(blobs=f"s3://models/fleet?endpoint={s3.endpoint}")
    devices = rig.simulate(1, target="rpi")
    versions = deploy_each(rig, [1, 2, 3, 4, 5])
    a_day_later()
    assert set(places(host_tools.prune(confirm=True))["blobs"].versions) == set(versions[:2])
    assert every_offered_rollback_works(rig, devices, monkeypatch) == versions[:1:-1]
    assert host_tools.deploy(rig.folder / "scaler-0.edge", confirm=True).uploaded_bytes > 100_000


@pytest.mark.full
def test_only_a_key_that_may_deploy_prunes_the_hub(rig):
    hub = rig.enter_context(Hub(rig.folder))
    rig.simulate(1, target="rpi")
    deploy_each(rig, [1])
    eventually(lambda: "a device is to run it" in places(host_tools.prune())["hub"].kept)
    (unneeded := hub.data / "versions" / ("a" * 64)).mkdir()
    (unneeded / "file").write_bytes(bytes(5000))
    os.utime(unneeded, (0, 0))

    host_tools.add_key("viewer", rig.folder / "viewer.key", watch=True)
    viewer = {"EDGE_HOME": str(rig.folder / "viewer"), "EDGE_KEY_FILE": rig.folder / "viewer.key"}
    refused = edge("prune", "--yes", env={**os.environ, **viewer}, status=1)
    assert "Only a key that may deploy" in refused.stdout
    assert "The hub: would free 5" in edge("prune", status=2).stderr and unneeded.exists()
    assert "The hub: freed 5" in edge("prune", "--yes").stdout
    assert len(list((hub.data / "versions").iterdir())) == 1
