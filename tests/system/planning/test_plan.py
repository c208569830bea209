"""`edge plan` and `edge deploy --dry-run`: their bytes, their refusals, and that they only read."""

import random

import pytest

import host_tools
from host_tools.cli.app import run
from host_tools.enrolment.keys import add_key
from sdk.errors import InputError
from tests.blob_servers import WebStore
from tests.lossy import make_guarded_version
from tests.processes import Hub
from tests.release_bundles import make_release
from tests.released import as_released
from tests.retrains import MODEL, fine_tuned, shifted
from tests.system.ci_job import become_ci_job
from tests.system.planning.fleet_files import (
    NORTH,
    actions,
    fresh_home,
    signed_by_hosts,
    write,
)

RPI = {"target": "rpi"}
# The entry itself, and the headers of the pieces.
OVERHEAD = 3_000


def weights(seed):
    return random.Random(seed).randbytes(100_000)


def planned_and_received(rig, bundle, **keys):
    applied = host_tools.apply(write(rig, (bundle, {**RPI, **keys})))
    [outcome] = applied.tables[0].devices
    assert applied.succeeded
    assert 0 <= outcome.bytes_received - applied.plan.bytes_to_send < OVERHEAD
    return applied.plan.bytes_to_send


@pytest.mark.parametrize(
    "source", ["host", *(pytest.param(it, marks=pytest.mark.full) for it in ("hub", "blobs"))]
)
def test_the_bytes_are_those_that_the_device_then_fetches(rig, monkeypatch, source):
    rig.simulate(1, target="rpi")
    if source == "blobs":
        host_tools.init(blobs=rig.enter_context(WebStore()).url)
    elif source == "hub":
        rig.enter_context(Hub(rig.folder))
    first, retrained, new = (
        rig.bundle(factor, target="rpi", make=make_guarded_version, weights=weights(seed))
        for factor, seed in ((2, 1), (3, 1), (4, 2))
    )
    become_ci_job(rig, monkeypatch)
    sizes = []
    for bundle in (first, retrained, new, retrained):
        if source != "host":
            fresh_home(rig, monkeypatch)
        sizes.append(planned_and_received(rig, bundle) // 100_000)
    # Two variants race, with a fallback as a delta. After that, only the winner is fetched. A job
    # that has only a hub has no old version to make deltas from.
    assert sizes == [2, 1 if source == "hub" else 0, 1, 0]


@pytest.mark.full
def test_a_releases_unchanged_members_and_files_are_not_counted(rig):
    rig.simulate(1, target="rpi")

    def release(seed):
        det, rec = ({"factor": 2, "padding": weights(each)} for each in (0, seed))
        members, files = {"det": det, "rec": rec}, {"dict.txt": weights(9)}
        return rig.bundle(members, target="rpi", make=make_release, files=files)

    assert [planned_and_received(rig, release(seed)) // 100_000 for seed in (1, 2)] == [3, 1]


def test_a_plan_restores_nothing_that_the_broker_lost_and_needs_no_key_that_signs(rig, monkeypatch):
    for name, target in (("cam-1", "rpi"), ("orin", "jetson")):
        rig.enrol(name, target, NORTH)
    bundle = rig.bundle(2, target="rpi", padding=weights(1))
    path = write(rig, (bundle, {"tags": NORTH}))

    plan = host_tools.plan(path)
    rehearsal = host_tools.deploy(bundle, tags=NORTH, dry_run=True).plan
    assert (rehearsal.changes, rehearsal.orders) == (plan.changes, plan.orders)
    assert signed_by_hosts(rig) == {}
    [change] = plan.changes
    assert (change.at_most, change.online, change.bytes_to_send // 100_000) == (True, False, 1)
    assert "also match orin, but its bundle is for rpi" in plan.notes[0]

    add_key("review", rig.folder / "review.key", watch=True)
    monkeypatch.setenv("EDGE_KEY", (rig.folder / "review.key").read_text())
    fresh_home(rig, monkeypatch)
    assert host_tools.plan(path) == plan
    assert run(["plan", str(path)]) == 1
    rig.mosquitto.kill()
    assert run(["plan", str(path)]) == 2


@pytest.mark.full
def test_one_tables_old_agent_stops_the_whole_file(rig):
    as_released(rig.enrol("old", "rpi")).start().wait_until_connected()
    new = rig.simulate(1, target="rpi")
    single, release = (
        rig.bundle(2, target="rpi"),
        rig.bundle({"a": 2}, target="rpi", make=make_release),
    )
    path = write(rig, (single, RPI), (release, RPI))
    for command in (host_tools.plan, host_tools.apply):
        with pytest.raises(InputError, match=r"table 2 .* 'old' is too old"):
            command(path)
    with pytest.raises(InputError, match="'old' is too old"):
        host_tools.deploy(release, dry_run=True)
    assert not any(new.versions().values())
    assert host_tools.apply(write(rig, (single, RPI))).succeeded
    assert not host_tools.plan(path, prune=True).would_change


@pytest.mark.full
def test_a_dry_run_on_this_computer_compares_and_refuses_as_the_real_one(tmp_path):
    options = {"name": "fashion", "variants": ["onnx-fp32"], "samples": MODEL.with_suffix(".npz")}
    plan = host_tools.deploy(MODEL, dry_run=True, **options).plan
    assert actions(plan.changes) == {("local", "fashion"): "install"}
    assert not any(each.models for each in host_tools.status().devices)

    real = host_tools.deploy(MODEL, **options)
    assert 0 <= real.devices[0].bytes_received - plan.bytes_to_send < 2 * OVERHEAD
    assert not host_tools.deploy(MODEL, dry_run=True, **options).plan.would_change
    with pytest.raises(host_tools.ComparisonError):
        host_tools.deploy(shifted(tmp_path), dry_run=True, **options)
    update = host_tools.deploy(fine_tuned(tmp_path), dry_run=True, **options).plan
    assert update.comparisons[0].samples and 0 < update.bytes_to_send < plan.bytes_to_send / 2
    assert host_tools.status().devices[0].models[0].version == real.version
