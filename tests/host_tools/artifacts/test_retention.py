"""The rule for which versions are kept, and deleting from a folder of versions by it."""

import os
import random
import time

from host_tools.artifacts.retention import ASKED, HELD, NEW, RECENT, Deployed, Needs, why_kept
from host_tools.artifacts.version_folders import VersionFolders
from host_tools.artifacts.version_store import VersionStore
from host_tools.deployment.bundles import store_bundle
from host_tools.fleet.home import Fleet
from sdk.limits import KEPT_VERSIONS
from tests.system.rig import scaler_bundle

DAY = 24 * 3600


def digest(number):
    return f"{number:064x}"


def deployed(number, at, model="m", target="rpi"):
    return Deployed(model=model, target=target, version=digest(number), first=at, last=at)


def test_a_year_of_deployments_keeps_a_bounded_set_that_holds_every_rollback():
    chance, stored, records, given = random.Random(1), {}, [], {}
    for number in range(1000):
        now = number * 365 * DAY / 1000
        series = ("rare", "rpi") if number < 3 else ("m", chance.choice(["rpi", "jetson"]))
        stored[digest(number)] = now
        records.append(deployed(number, now, *series))
        given.setdefault(series, []).append(digest(number))
        needs = Needs({digest(3): HELD}, frozenset({"m", "rare"}))
        stored = {it: stored[it] for it in why_kept(stored, records, needs, now)}
        records = [each for each in records if each.version in stored]
        assert len(stored) <= 2 * KEPT_VERSIONS + 4
    last = {version for each in given.values() for version in each[-KEPT_VERSIONS:]}
    assert stored.keys() == last | {digest(3)}


def test_a_removed_model_goes_after_a_month_unless_a_device_is_unknown():
    stored, records, removed = {digest(1): 0}, [deployed(1, 0)], Needs({}, frozenset())
    assert why_kept(stored, records, removed, 29 * DAY) == {digest(1): RECENT}
    assert why_kept(stored, records, removed, 31 * DAY) == {}
    assert why_kept(stored, records, Needs({}, None), 999 * DAY) == {digest(1): RECENT}
    assert why_kept(stored, [], removed, DAY / 2) == {digest(1): NEW}


def test_tidying_leaves_what_is_held_foreign_or_unreadable(tmp_path):
    folders = VersionFolders(tmp_path / "versions")
    unneeded, asked, held, damaged = map(digest, range(4))
    for version in (unneeded, asked, held, damaged):
        folders.create(version)
    for name in ("notes", ".staging-old", ".dropped-half"):
        (folders.root / name).mkdir()
    (folders.root / damaged / "deployed.json").write_text("{")
    (folders.root / unneeded / "own").write_bytes(bytes(1000))
    (folders.root / unneeded / "shared").write_bytes(bytes(50_000))
    os.link(folders.root / unneeded / "shared", folders.root / asked / "shared")
    for path in folders.root.iterdir():
        os.utime(path, (0, time.time() - 2 * DAY))
    (folders.root / ".staging-new").mkdir()
    needs = Needs({asked: ASKED})
    assert 1000 < folders.size([unneeded]) < 2000
    assert folders.reasons(needs)[held] is None

    folders.hold(held)  # By another command, after this one has looked.
    assert not folders.drop(held)
    assert set(folders.tidy(needs)) == {unneeded, ".staging-old", ".dropped-half"}
    left = {path.name for path in folders.root.iterdir()}
    assert left == {asked, held, damaged, "notes", ".staging-new"}
    assert (folders.root / asked / "shared").stat().st_size == 50_000


def test_a_version_of_an_earlier_release_counts_as_deployed_and_a_refused_one_does_not(tmp_path):
    fleet = Fleet.open()
    earlier, refused = (store_bundle(fleet, scaler_bundle(tmp_path, each)) for each in (1, 2))
    folders = VersionStore(fleet).folders
    (folders.root / earlier / "deployed.json").unlink()
    for version in (earlier, refused):
        os.utime(folders.root / version, (0, 0))
    assert folders.reasons(Needs({}, frozenset({"scaler"}))) == {earlier: RECENT, refused: None}
