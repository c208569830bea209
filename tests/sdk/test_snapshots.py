"""Releases in apps, on a real store and a real runtime, with no agent."""

import os
import threading

import pytest

import sdk
from agent.state.store_writer import StoreWriter
from sdk.errors import BundleError
from sdk.store.damage import find_damage
from tests.bundles import Keys, X, install
from tests.processes import eventually
from tests.release_bundles import install_release, make_release
from tests.serving import run_app

ODD_FILES = {
    "dict.txt": b"a\r\n\xff",
    "empty": b"",
    "same.bin": b"a\r\n\xff",
    ".größe 1.py": b"1/0",
}


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGE_STORE", str(tmp_path / "store"))
    return StoreWriter(tmp_path / "store")


def release(store, number, **members):
    """Both models multiply by `number`, and the dictionary says it."""
    members = {"det": number, "rec": number, **members}
    return install_release(store.root, members, {"dict.txt": b"%d" % number})


def numbers(ocr):
    answers = [ocr[name].infer(X).item(0) for name in ("det", "rec")]
    return [*answers, int(ocr.files["dict.txt"].read_text())]


def damage(path):
    path.chmod(0o644)
    path.write_bytes(b"9" + path.read_bytes())


def test_a_snapshot_keeps_its_version_on_the_disk_until_it_closes(store):
    first = release(store, 2)
    model = sdk.load("ocr")
    with model.snapshot() as ocr:
        path = ocr.files["dict.txt"]
        for number in (3, 4, 5):
            latest = release(store, number)
        eventually(lambda: model.version == latest[:8])
        store.delete_unused(())
        assert (numbers(ocr), ocr.version, ocr["rec"].version) == ([2] * 3, first[:8], first[:8])
        assert numbers(model.snapshot()) == [5] * 3
        assert all(map(store.blobs.is_intact, store.release(first).blobs))
    store.delete_unused(())
    assert not path.parent.exists()
    assert len(list(store.versions.iterdir())) == 6  # Two releases, with two members each.
    with pytest.raises(sdk.InputError, match="closed"):
        ocr["rec"]


def test_threads_never_see_two_versions_in_a_snapshot(store):
    release(store, 1)
    model, seen, done = sdk.load("ocr"), set(), threading.Event()

    def call():
        while not done.wait(0.002):
            with model.snapshot() as ocr:
                seen.add(tuple(numbers(ocr)))

    threads = [threading.Thread(target=call) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        for number in (2, 3, 4):
            release(store, number)
            eventually(lambda number=number: (number,) * 3 in seen)
    finally:
        done.set()
    assert {len(set(each)) for each in seen} == {1}


def test_an_unchanged_member_stays_loaded(store):
    release(store, 2)
    model = sdk.load("ocr")

    def runners():
        return [each._source.loaded.runner for each in model.snapshot().values()]

    det, rec = runners()
    version = release(store, 3, det=2)
    eventually(lambda: model.version == version[:8])
    assert [each in (det, rec) for each in runners()] == [True, False]
    assert model.snapshot()["det"].infer_with_version(X)[1] == version[:8]


@pytest.mark.parametrize("part", ["member", "file"])
def test_nothing_switches_unless_every_part_loads(store, caplog, monkeypatch, part):
    monkeypatch.setattr("sdk.app.sources.watch", lambda source: None)
    first = release(store, 2)
    model = sdk.load("ocr")
    new = store.release(release(store, 3, det=4))
    if part == "member":
        damage(store.blobs.path(new.member("rec").manifest.variants[0].file))
    else:
        damage(store.file_path("dict.txt", new.files["dict.txt"]))
    model._source.refresh()
    assert "stays on" in caplog.text
    assert numbers(model.snapshot()) == numbers(sdk.load("ocr").snapshot()) == [2] * 3
    problem = find_damage(store, "ocr")
    assert {"member": "rec's onnx-fp32", "file": "side file dict.txt"}[part] in problem
    assert f"get the previous version, {first[:8]}" in problem


@pytest.mark.parametrize(
    ("members", "files", "why"),
    [
        ({"det": 3}, {"dict.txt": b""}, "model rec is gone"),
        ({"det": 3, "rec": 3}, {}, "file dict.txt is gone"),
        ({"det": 3, "rec": {"factor": 3, "input_name": "z"}}, {"dict.txt": b""}, "in rec, input z"),
    ],
)
def test_an_app_stays_when_a_part_goes_or_breaks(store, caplog, members, files, why):
    release(store, 2)
    model = sdk.load("ocr")
    install_release(store.root, members, files)
    eventually(lambda: why in caplog.text)
    assert numbers(model.snapshot()) == [2] * 3


def test_members_are_called_by_name_and_mistakes_say_what_to_do(store):
    release(store, 2, rec=3)
    assert (sdk.infer("ocr/det", X).item(0), sdk.infer("ocr/rec", X).item(0)) == (2, 3)
    assert sdk.load("ocr/rec").name == sdk.load("ocr").snapshot()["rec"].name == "ocr/rec"
    with pytest.raises(sdk.InputError, match=r'several models: det, rec.*snapshot.*"ocr/det"'):
        sdk.infer("ocr", X)
    with pytest.raises(sdk.ModelNotFoundError, match=r"no model 'rek'\. Did you mean 'rec'"):
        sdk.load("ocr/rek")
    with sdk.load("ocr").snapshot() as ocr:
        assert ("cls" in ocr, ocr.files.get("dic.txt")) == (False, None)
        with pytest.raises(KeyError, match=r"Did you mean 'dict\.txt'"):
            ocr.files["dic.txt"]


def test_a_file_in_a_folder_named_like_a_model_is_still_a_file(store, tmp_path, monkeypatch):
    install(store.root, 2)
    (tmp_path / "scaler").mkdir()
    Keys().bundle(tmp_path / "scaler/next.edge", 3)
    monkeypatch.chdir(tmp_path)
    assert sdk.load("scaler/next.edge").infer(X).item(0) == 3


def test_a_single_model_has_snapshots_and_may_gain_a_file(store):
    install(store.root, 2)
    model = sdk.load("scaler")
    with model.snapshot() as held:
        assert (list(held), dict(held.files)) == (["scaler"], {})
        version = install_release(store.root, {"": 3}, {"dict.txt": b"3"}, name="scaler")
        eventually(lambda: model.version == version[:8])
        assert (held["scaler"].infer(X).item(0), model.infer(X).item(0)) == (2, 3)
    assert model.snapshot().files["dict.txt"].read_bytes() == b"3"


@pytest.mark.parametrize("kind", ["deployed", "bundle"])
def test_side_files_are_exact_read_only_and_checked(store, tmp_path, kind):
    members = {"det": 2, "rec": 3}
    install_release(store.root, members, ODD_FILES)
    bundle = Keys().bundle(tmp_path / "ocr.edge", members, make=make_release, files=ODD_FILES)
    with sdk.load(bundle if kind == "bundle" else "ocr").snapshot() as ocr:
        assert ocr["rec"].infer(X).item(0) == 3
        assert {path.name: path.read_bytes() for path in ocr.files.values()} == ODD_FILES
        assert {path.stat().st_mode & 0o777 for path in ocr.files.values()} == {0o444}
        damage(ocr.files["dict.txt"])
        with pytest.raises(BundleError, match=r"dict\.txt of 'ocr' is damaged"):
            ocr.files["dict.txt"]
        assert ocr.files["same.bin"].read_bytes() == ODD_FILES["same.bin"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="It needs fork.")
def test_a_forked_child_keeps_a_snapshot_and_takes_new_ones(store):
    release(store, 2)
    app = run_app(
        """
import os
from tests.sdk.test_snapshots import StoreWriter, numbers, release
from pathlib import Path
store, model = StoreWriter(Path(os.environ["EDGE_STORE"])), sdk.load("ocr")
held = model.snapshot()
for number in (3, 4):
    release(store, number)
if os.fork() == 0:
    store.delete_unused(())
    print(numbers(held), numbers(model.snapshot()), numbers(held), flush=True)
    os._exit(0)
os.wait()
"""
    )
    assert app.stdout.strip() == "[2.0, 2.0, 2] [4.0, 4.0, 4] [2.0, 2.0, 2]", app.stderr


@pytest.mark.parametrize(
    ("used", "follows"), [("rec", True), ("dict.txt", True), ("cls", False), ("new.txt", False)]
)
def test_an_app_follows_a_rollback_unless_it_uses_what_the_update_added(
    store, monkeypatch, used, follows
):
    monkeypatch.setattr("sdk.app.sources.watch", lambda source: None)
    release(store, 2)
    files = {"dict.txt": b"3", "new.txt": b""}
    failed = install_release(store.root, {"det": 3, "rec": 3, "cls": 3}, files)
    whole, kept, added = map(sdk.load, ("ocr", "ocr/rec", "ocr/cls"))
    with whole.snapshot() as ocr:
        assert (ocr.files if used in files else ocr)[used]
    store.roll_back("ocr", failed)
    for model in (whole, kept, added):
        model._source.refresh()
    assert numbers(whole.snapshot()) == [2 if follows else 3] * 3
    assert (kept.infer(X).item(0), added.infer(X).item(0)) == (2, 3)


def test_a_plain_call_follows_a_rollback_to_the_single_model(store):
    install(store.root, 2)
    failed = install_release(store.root, {"net": 3}, {"dict.txt": b""}, name="scaler")
    assert sdk.infer("scaler", X).item(0) == 3
    store.roll_back("scaler", failed)
    eventually(lambda: sdk.infer("scaler", X).item(0) == 2)


def test_a_release_that_regains_a_member_keeps_no_version_for_plain_calls(store):
    install_release(store.root, {"det": 2})
    failed = install_release(store.root, {"det": 3, "rec": 3})
    model = sdk.load("ocr")
    store.roll_back("ocr", failed)
    eventually(lambda: len(model.snapshot()) == 1)
    install_release(store.root, {"det": 4, "rec": 4})
    eventually(lambda: len(model.snapshot()) == 2)
    with pytest.raises(sdk.InputError, match="several models"):
        model.infer(X)
