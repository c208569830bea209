"""Releases from the host to real agents, over a real broker."""

import os
import random
import shutil

import pytest
from msgspec.structs import replace

import host_tools
import sdk
from sdk.errors import InputError
from sdk.limits import MAX_MEMBERS, MAX_SIDE_FILES
from sdk.setup.device_config import read_config
from tests.blob_servers import WebStore
from tests.bundles import X, scaler
from tests.processes import Agent, Hub, edge_agent, eventually
from tests.release_bundles import make_release
from tests.released import as_released, run_released, upgrade
from tests.serving import NEGATIVE, figures, nan_on_negatives
from tests.system.ci_job import become_ci_job
from tests.system.rig import deploy, files_of
from tests.tools import edge, edge_json

WEIGHTS = random.Random(1).randbytes(200_000)
OLD_APP = "import numpy, sdk; print(sdk.load(sys.argv[1], shared={}).infer([[1, 2, 3, 4]]).item(0))"


def bundle(rig, members, files=None, **options):
    return rig.bundle(members, make=make_release, files=files, **options)


def heavy(factor):
    return {"factor": factor, "padding": WEIGHTS}


def served(**options):
    with sdk.load("ocr", follow=False, **options).snapshot() as ocr:
        factors = {name: model.infer(X).item(0) for name, model in ocr.items()}
        return factors, {name: path.read_bytes() for name, path in ocr.files.items()}


def races(agent):
    return {name: each.race for name, each in agent.store.pointer("ocr").active.members.items()}


def deploy_and_listen(path, **options):
    said = []
    return deploy(path, progress=said.append, **options), " ".join(said)


def test_only_what_changed_is_sent_and_raced_and_one_bad_member_stops_all(rig, agent):
    files = {"dict.txt": b"a", "empty": b""}
    first = deploy(bundle(rig, {"det": heavy(2), "rec": 3}, files), max_threads=1)
    assert [each.selected.threads for each in first.members] == [1, 1]
    raced = races(agent)

    files = {**files, "dict.txt": os.urandom(30_000), "added": b""}
    outcome, said = deploy_and_listen(
        bundle(rig, {"det": heavy(2), "rec": 3}, files), max_threads=1
    )
    assert 30_000 < outcome.bytes_received < 30_000 + 20_000
    assert (races(agent), "checking onnx" in said) == (raced, False)
    assert served() == served(shared=True) == ({"det": 2, "rec": 3}, files)

    with pytest.raises(InputError, match="as a whole, so give 'ocr' and not 'ocr/rec'"):
        host_tools.remove("ocr/rec", devices=["cam-1"])
    host_tools.rollback("ocr", devices=["cam-1"])
    assert (served()[1], races(agent)) == ({"dict.txt": b"a", "empty": b""}, raced)

    eventually(lambda: len(list(agent.store.files.iterdir())) == 2)
    before = files_of(agent.store)
    wrong = {"factor": 5, "variants": {"onnx-fp32": scaler(6)}}
    refused = deploy(bundle(rig, {"det": 4, "rec": wrong}, files), max_threads=1)
    assert (refused.state, refused.reason[:26]) == ("rejected", "ocr/rec: No variant passed")
    assert [(it.model, it.candidates[0].verdict) for it in refused.members] == [
        ("ocr/rec", "inaccurate")
    ]
    eventually(lambda: files_of(agent.store) == before)

    refused = deploy(bundle(rig, {"det": heavy(2), "cls": 3}))
    assert "model rec is gone; file dict.txt is gone" in refused.reason


@pytest.mark.full
def test_the_largest_release_sends_little_for_one_file(rig, agent):
    members = {f"model{n}": n + 1 for n in range(MAX_MEMBERS)}
    files = {f"file{n}.txt": b"%d" % n for n in range(MAX_SIDE_FILES)}
    assert deploy(bundle(rig, members, files), max_threads=1).state == "active"
    outcome = deploy(bundle(rig, members, {**files, "file0.txt": b"x"}), max_threads=1)
    assert outcome.bytes_received < 20_000
    assert [each.unchanged for each in outcome.members] == [True] * MAX_MEMBERS
    assert deploy(bundle(rig, members, name="second"), max_threads=1).state == "active"
    assert "counting each one of a release" in deploy(rig.bundle(2)).reason


@pytest.mark.full
def test_a_fault_in_one_member_takes_back_every_member_and_file(rig, agent):
    deploy(bundle(rig, {"det": 2, "rec": 2}, {"dict.txt": b"2"}))
    bad = {"factor": 3, "variants": nan_on_negatives(3)}
    deploy(bundle(rig, {"det": 3, "rec": bad}, {"dict.txt": b"3"}))
    model = sdk.load("ocr")
    model.snapshot()["det"].infer(X)
    eventually(lambda: figures(agent.store, "ocr").members["det"].calls == 1)
    eventually(lambda: (model.snapshot()["rec"].infer(NEGATIVE) == NEGATIVE * 2).all())
    assert served() == ({"det": 2, "rec": 2}, {"dict.txt": b"2"})
    assert "ocr/rec gave NaN" in agent.log


@pytest.mark.full
def test_damage_is_repaired_from_the_device_and_from_a_hub(rig, agent):
    rig.enter_context(Hub(rig.folder))
    for text in (b"old", b"new"):
        deploy(bundle(rig, {"det": heavy(2), "rec": 3}, {"dict.txt": text}))
    store = agent.store
    release = store.release(store.pointer("ocr").active.version)
    side, model = release.files["dict.txt"], release.member("det").manifest.variants[0].file
    copy = store.file_path("dict.txt", side)
    copy.unlink()
    eventually(lambda: side.is_at(copy))
    # The update's own catalog lists neither this file nor this manifest.
    store.blobs.path(model).write_bytes(b"rot")
    store.manifest_path(release.member("rec").version).unlink()
    eventually(lambda: store.blobs.is_intact(model) and agent.log.count("is repaired") == 2)
    assert served() == ({"det": 2, "rec": 3}, {"dict.txt": b"new"})


@pytest.mark.full
def test_a_new_host_sends_deltas_by_way_of_a_blob_store(rig, agent, monkeypatch):
    host_tools.init(blobs=rig.enter_context(WebStore()).url)
    table = os.urandom(100_000)
    versions = [
        bundle(rig, {"det": heavy(2), "rec": heavy(rec)}, {"table.bin": table + end})
        for rec, end in ((3, b""), (3, b"a"), (4, b"b"))
    ]
    for each in versions[:2]:
        deploy(each)
    become_ci_job(rig, monkeypatch)
    update = host_tools.deploy(versions[2], devices=["cam-1"])
    [outcome] = update.devices
    assert update.shipment.least_bytes <= outcome.bytes_received < 20_000
    assert [each.unchanged for each in outcome.members] == [True, False]
    assert (outcome.blob_store_unused, served()[0]) == (None, {"det": 2, "rec": 4})


@pytest.mark.full
@pytest.mark.parametrize("age", ["current", "old"])
def test_a_hub_serves_a_release_and_its_update_to_a_device_that_was_away(rig, agent, age):
    hub = Hub(rig.folder)
    rig.enter_context(as_released(hub) if age == "old" else hub)
    for text in (b"a", b"b"):
        agent.stop()
        path = bundle(rig, {"det": heavy(2), "rec": 3}, {"dict.txt": text})
        assert deploy(path, detach=True).state == "pending"
        agent.start()
        eventually(lambda text=text: agent.store.names() and served()[1] == {"dict.txt": text})
    large = [it for it in rig.folder.glob("**/parcels/*") if it.stat().st_size > len(WEIGHTS)]
    assert [each.stat().st_nlink for each in large] == [1 if age == "old" else 2] * 2


@pytest.mark.full
def test_a_device_that_is_enrolled_later_gets_the_whole_release(rig, monkeypatch):
    host_tools.init(blobs=rig.enter_context(WebStore()).url)
    rig.device(target="rpi")
    for text in (b"a", b"b"):
        path = bundle(rig, {"det": 2, "rec": 3}, {"dict.txt": text}, target="rpi")
        version = host_tools.deploy(path, max_threads=1).version
    enrolment = host_tools.add_device("late", output=rig.folder / "late.toml", target="rpi")
    assert [each.version for each in enrolment.models] == [version]
    config = replace(read_config(rig.folder / "late.toml"), store=str(rig.folder / "late-store"))
    eventually(rig.enter_context(Agent(config, rig.folder)).store.names)
    monkeypatch.setenv("EDGE_STORE", config.store)
    assert served() == ({"det": 2, "rec": 3}, {"dict.txt": b"b"})


@pytest.mark.full
def test_a_canary_that_refuses_a_member_stops_the_rollout(rig, agent):
    other = rig.device("cam-2")
    options = {"devices": ["cam-1", "cam-2"], "timeout": 200}
    host_tools.deploy(bundle(rig, {"det": 2, "rec": 2}), **options)
    wrong = {"factor": 5, "variants": {"onnx-fp32": scaler(6)}}
    stopped = host_tools.deploy(bundle(rig, {"det": 3, "rec": wrong}), canary=1, **options)
    assert (stopped.rollout.state, "ocr/rec" in stopped.rollout.reason) == ("stopped", True)
    passed = host_tools.deploy(
        bundle(rig, {"det": 3, "rec": 3}), canary=1, soak=0.5, min_calls=0, **options
    )
    assert passed.succeeded
    assert other.store.pointer("ocr").active.version[:8] == passed.version


@pytest.mark.full
def test_a_canary_waits_for_a_call_to_a_changed_member_but_not_to_the_others(rig, agent):
    options = {"devices": ["cam-1"], "max_threads": 1}
    host_tools.deploy(bundle(rig, {"det": 2, "cls": 2, "rec": 2}), **options)
    update, waits = bundle(rig, {"det": 2, "cls": 2, "rec": 3}), []

    def app(said):
        if "--min-calls" in said:
            waits.append(said)
            sdk.infer("ocr/rec" if "no app has called" in said else "ocr/det", X)

    result = host_tools.deploy(update, canary=1, soak=0.5, min_calls=1, progress=app, **options)
    assert result.rollout.state == "passed"
    assert "no app has called ocr/rec, which" in waits[-1]


@pytest.mark.full
def test_an_old_agent_never_installs_a_part_of_a_release(rig):
    agent, path = as_released(rig.enrol()), bundle(rig, {"": 2}, {"dict.txt": b"a"})
    rig.enter_context(Hub(rig.folder))
    assert deploy(path, detach=True).state == "pending"  # The host has never heard this agent.
    agent.start().wait_until_connected()
    eventually(lambda: "Upgrade edgeship" in agent.log)
    assert files_of(agent.store) == {}
    with pytest.raises(InputError, match=r"'cam-1' is too old.*device add cam-1`.*side files"):
        deploy(path)
    upgrade(agent).wait_until_connected(times=2)
    assert deploy(path).state == "active"


@pytest.mark.full
def test_an_old_app_runs_a_model_with_side_files_and_is_told_of_several(rig, agent):
    deploy(rig.bundle(2))
    deploy(bundle(rig, {"": 3}, {"dict.txt": b"a"}, name="scaler"))
    for shared in (False, True):
        assert run_released(OLD_APP.format(shared), "scaler").strip() == "3.0"
    eventually(lambda: figures(agent.store).calls == 2)
    deploy(bundle(rig, {"det": 2, "rec": 3}))
    app = "import sdk\ntry: sdk.load('ocr')\nexcept sdk.EdgeError as error: print(error)"
    assert "Upgrade edgeship" in run_released(app)


@pytest.mark.full
def test_a_folder_is_built_deployed_and_loaded_by_hand(rig, tmp_path, monkeypatch):
    folder = tmp_path / "my ocr"
    (folder / "data").mkdir(parents=True)
    for name, data in {"a.onnx": scaler(2), "b.onnx": scaler(3), "data/dict.txt": b"a"}.items():
        (folder / name).write_bytes(data)
    (folder / "edge.toml").write_text(
        'name = "ocr"\nfiles = ["data/dict.txt"]\n'
        '[models.det]\nmodel = "a.onnx"\n[models.rec]\nmodel = "b.onnx"\n'
    )
    built = edge_json("build", folder, "-o", tmp_path / "ocr.edge")
    assert [each["model"] for each in built["members"]] == ["ocr/det", "ocr/rec"]
    deployed = edge_json("deploy", folder / "edge.toml")
    assert (deployed["version"], deployed["files"]) == (built["version"], built["files"])
    assert served() == ({"det": 2, "rec": 3}, {"dict.txt": b"a"})

    moved = shutil.move(folder, tmp_path / "elsewhere")
    (moved / "data/dict.txt").write_bytes(b"b")
    printed = edge("deploy", moved).stdout
    assert "ocr/det is unchanged" in printed
    assert 'release.files["dict.txt"]' in printed

    device = rig.enrol()
    edge_agent("load", tmp_path / "ocr.edge", "--config", device.config_path)
    monkeypatch.setenv("EDGE_STORE", device.config.store)
    assert served() == ({"det": 2, "rec": 3}, {"dict.txt": b"a"})
