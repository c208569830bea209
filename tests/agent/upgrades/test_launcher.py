"""The launcher's choice at each start, with real files and signatures."""

import errno
import json
import os
import socket
import zipfile
from pathlib import Path

import pytest
from msgspec.structs import replace

from agent.errors import PostponedError
from agent.job import Job
from agent.state.ledger import Ledger
from agent.state.store_writer import StoreWriter
from agent.upgrades import packages, staging
from agent.upgrades.launcher import Launcher
from agent.upgrades.record import Staged, Trial, UpgradeFolder
from agent.upgrades.upgrader import Upgrader
from sdk.base.formats import AGENT
from sdk.bundle.blob import Blob
from sdk.errors import BundleError
from sdk.limits import MAX_FAILED_STARTS, MAX_TRIAL_STARTS
from sdk.protocol import wire
from sdk.protocol.messages import Entry, Platform, ReportedModel
from sdk.protocol.records import StandingOrder
from sdk.protocol.trust import Trust
from sdk.protocol.upgrades import Upgrade, is_lower
from sdk.setup.device_config import render_config
from tests.agent.upgrades.bare_host import DEVICE, FLEET, Keys

FILES = {"agent/__init__.py": "a = 1", "sdk/__init__.py": ""}


class Board:
    """It is its own fetcher, of files that are at hand."""

    def __init__(self, root):
        self.root, self.keys, self.config = root, Keys(), root / "agent.toml"
        self.config.write_text(render_config(self.keys.config(root)))
        self.store = StoreWriter(root / "store")
        self.store.create()
        self.installation = self.start().platform.installation
        self.folder = UpgradeFolder(root / "upgrades" / "first")

    def start(self, environment="first"):
        return Launcher(self.config, self.root / environment, self.root / "upgrades").choose()

    def change(self, **fields):
        self.folder.write(replace(self.folder.read(), **fields))

    def loose_file(self, sha256, name, limit):
        return self.root / sha256

    def stage(self, files=FILES, key="upgrader", device=DEVICE, **fields):
        path = self.root / "wheel"
        with zipfile.ZipFile(path, "w") as wheel:
            for name, text in files.items():
                wheel.writestr(name, text)
        blob = Blob.of_file(path)
        path.rename(self.root / blob.sha256)
        upgrade = Upgrade({"edgeship-9.0-py3-none-any.whl": blob})
        (self.root / upgrade.version).write_bytes(wire.encode(upgrade))
        staging.install(self.folder, upgrade.version, self, self.store, Job())
        entry = replace(Entry(AGENT, 1, upgrade.version, installation=self.installation), **fields)
        signed = wire.sign(entry, getattr(self.keys, key), FLEET, device)
        return Staged(upgrade.version, signed, self.keys.chain)

    def confirm(self, **options):
        self.change(confirmed=(staged := self.stage(**options)))
        return staged.version


@pytest.fixture
def board(tmp_path, monkeypatch):
    monkeypatch.setattr("agent.upgrades.packages.describe", Platform)  # It is slow.
    return Board(tmp_path)


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"key": "plain"}, "no right to upgrade"),
        ({"key": "device"}, "unknown key"),
        ({"device": "cam-2"}, "another device"),
        ({"model": "scaler", "key": "plain"}, "for something else"),
        ({"version": "0" * 64}, "for something else"),
        ({"installation": None}, "earlier installation"),
    ],
)
def test_only_an_upgrade_that_was_signed_for_this_installation_runs(board, options, why):
    board.confirm(**options)
    launch = board.start()
    assert launch.version is None and why in launch.problem


def test_key_lists_from_another_root_grant_nothing(board):
    board.keys = Keys()
    board.confirm()
    assert "unknown key" in board.start().problem


def link_in_place(path):
    path.rename(path.parents[2] / "moved")
    path.symlink_to(path.parents[2] / "moved")


@pytest.mark.parametrize(
    "tamper",
    [
        lambda site: (site / "agent/__init__.py").write_text("a = 2"),
        lambda site: (site / "agent/__init__.py").write_text("a = 1;"),
        lambda site: (site / "agent/__init__.py").unlink(),
        lambda site: link_in_place(site / "agent/__init__.py"),
        lambda site: (site / "msgspec.py").touch(),
        lambda site: (site / "agent/__pycache__").symlink_to(site.parent),
        lambda site: (site.parent / "upgrade.json").write_text("{}"),
        lambda site: next((site.parents[2] / "wheels").iterdir()).write_text(""),
        lambda site: site.rename(site.with_name("gone")),
    ],
)
def test_a_changed_upgrade_gives_way_to_the_installed_agent(board, tamper):
    version = board.confirm()
    assert board.start().version == version
    tamper(board.folder.site(version))
    launch = board.start()
    assert launch.version is None and "installed over ssh runs in its place" in launch.problem


def test_bytecode_is_never_trusted(board):
    version = board.confirm()
    planted = board.folder.site(version) / "agent/__pycache__/__init__.cpython-38.pyc"
    planted.parent.mkdir()
    planted.touch()
    assert board.start().version == version and not planted.exists()


@pytest.mark.parametrize("name", ["../up", "/abs", "a/../../up", "x.data/purelib/../../up", "a//b"])
def test_no_path_in_a_wheel_leaves_its_folder(board, name):
    with pytest.raises(BundleError, match="not allowed"):
        board.stage({**FILES, name: ""})
    assert not list(board.folder.agents.glob("*/site*"))


def test_a_wheel_without_an_agent_or_with_clashing_paths_is_refused(board):
    with pytest.raises(BundleError, match="holds no agent"):
        board.stage({"other.py": ""})
    with pytest.raises(BundleError, match="a file and a folder"):
        board.stage({**FILES, "agent/__init__.py/x": ""})


def test_an_upgrade_waits_for_disk_space(board, monkeypatch):
    monkeypatch.setattr("agent.state.store_writer._RESERVE_BYTES", 2**60)
    with pytest.raises(PostponedError, match="too full"):
        board.stage()


def test_a_failed_trial_brings_back_the_last_confirmed_upgrade(board):
    old = board.confirm()
    board.change(trial=Trial(new := board.stage({**FILES, "new.py": ""})))
    for _ in range(MAX_TRIAL_STARTS):
        assert (board.start().version, board.folder.read().failure) == (new.version, None)
    launch = board.start()
    assert (launch.version, launch.on_trial, launch.problem) == (old, False, None)
    assert board.folder.read().failure.version == new.version


def test_a_launcher_that_is_killed_while_it_verifies_still_ends_the_trial(board, monkeypatch):
    def killed(*arguments):
        raise SystemExit

    board.change(trial=Trial(board.stage()))
    monkeypatch.setattr("agent.upgrades.wheels.verify", killed)
    for _ in range(MAX_TRIAL_STARTS):
        with pytest.raises(SystemExit):
            board.start()
    assert board.start().version is None and "3 starts" in board.folder.read().failure.reason


def test_systemd_waits_for_as_long_as_the_verification_gets_on(board, monkeypatch):
    board.confirm()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind("")
        monkeypatch.setenv("NOTIFY_SOCKET", address := f"@{systemd.getsockname()[1:].decode()}")
        monkeypatch.setattr("agent.systemd._EXTENSION_GAP_SECONDS", 0)
        board.start()
        for _ in FILES:
            assert systemd.recv(99, socket.MSG_DONTWAIT) == b"EXTEND_TIMEOUT_USEC=120000000"
    assert os.environ["NOTIFY_SOCKET"] == address  # The agent needs it next.


def test_a_trials_time_counts_within_one_boot(board):
    overdue = Trial(board.stage(), starts=1, deadline=0.0)
    board.change(trial=overdue, boot="an earlier boot")
    assert board.start().on_trial
    board.change(trial=overdue)
    assert not board.start().on_trial and "within 300 s" in board.folder.read().failure.reason


def test_a_revocation_ends_a_trial_and_spares_a_confirmed_agent(board):
    confirmed = board.confirm()
    board.change(trial=Trial(board.stage({**FILES, "new.py": ""})))
    board.keys.sign_list(revoked=True)
    board.change(keys=board.keys.chain)
    assert board.start().version == confirmed and "revoked" in board.folder.read().failure.reason


def test_a_failed_trial_undoes_migrations_and_nothing_else(board):
    migrated, deleted, updated = (board.store.models / f"{name}.json" for name in "abc")
    for path in (migrated, deleted, updated):
        path.write_text('{"value": 1}')
    board.change(trial=Trial(board.stage()))
    assert board.start().on_trial
    migrated.write_text('{"format": 2}')
    deleted.unlink()
    updated.write_text('{"value": 2}')
    while board.start().on_trial:
        pass
    assert [json.loads(it.read_text())["value"] for it in (migrated, deleted, updated)] == [1, 1, 2]


def test_a_confirmed_agent_that_keeps_ending_gives_way_for_one_start(board):
    version = board.confirm()
    started = [board.start().version for _ in range(MAX_FAILED_STARTS + 2)]
    assert started == [*[version] * MAX_FAILED_STARTS, None, version]


def full(*arguments):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_full_disk_starts_no_trial_and_keeps_the_confirmed_agent(board, monkeypatch):
    confirmed = board.confirm()
    board.change(trial=Trial(board.stage({**FILES, "new.py": ""})))
    monkeypatch.setattr(UpgradeFolder, "write", full)
    assert board.start().version == confirmed


def test_what_a_full_disk_kept_out_of_the_record_is_written_later(board, monkeypatch):
    board.change(trial=Trial(board.stage()))
    assert board.start().on_trial
    board.keys.sign_list()
    ledger = Ledger(keys=board.keys.chain)
    with monkeypatch.context() as patch:
        patch.setattr(UpgradeFolder, "write", full)
        upgrader = Upgrader(board.start(), board.keys.config(board.root), board.store)
        upgrader.follow(ledger)
    assert not upgrader.on_trial and upgrader.keys == board.keys.chain
    upgrader.follow(ledger)
    # If the trial went on, its old checkpoint would undo what this agent does meanwhile.
    assert (board.folder.read().trial, board.folder.read().keys) == (None, board.keys.chain)


def test_an_agent_that_the_launcher_could_not_choose_says_so(board):
    upgrader = Upgrader(None, board.keys.config(board.root), board.store)
    models = {AGENT: ReportedModel(state="active")}
    shown = upgrader.shown_in(models, Trust.pinned(FLEET, board.keys.root.public))
    assert "installed over ssh runs" in shown[AGENT].problem


def test_a_damaged_record_has_a_spare_and_a_lost_one_is_reported(board):
    version = board.confirm()
    (board.folder.root / "state.json").write_text("{")
    assert board.start().version == version
    for path in board.folder.root.glob("state.*"):
        path.unlink()
    launch = board.start()
    assert "is lost" in launch.problem and launch.platform.installation != board.installation


def test_another_installation_runs_no_upgrade_even_if_it_is_copied_there(board):
    board.confirm()
    board.folder.root.rename(board.folder.root.with_name("second"))
    assert "earlier installation" in board.start("second").problem


def test_a_clone_and_a_setting_of_a_later_agent_are_no_obstacle(board):
    identity = Path(board.root, "identity.json")
    identity.write_text(json.dumps({"name": "image-1234"}))
    image = f'{board.config.read_text()}join_token = "x"\nidentity = "identity.json"\nlater = 1\n'
    board.config.write_text(image)
    assert board.confirm(device="image-1234") == board.start().version


def test_a_package_with_unreadable_metadata_is_left_out_of_the_platform(tmp_path, monkeypatch):
    (tmp_path / "msgspec-9.dist-info").mkdir()
    (tmp_path / "msgspec-9.dist-info/METADATA").write_bytes(b"Name: msgspec\nVersion: \xff\n")
    monkeypatch.syspath_prepend(tmp_path)
    found = packages.describe("first").packages
    assert "numpy" in found and "msgspec" not in found


def test_no_key_can_leave_an_upgrade_as_a_standing_order():
    with pytest.raises(ValueError, match="standing order"):
        StandingOrder(Entry(AGENT, 1, "0" * 64))


def test_version_numbers_are_ordered_as_releases():
    ordered = ["0.1.9", "0.2rc1", "0.2", "0.2.1", "0.10", "1"]
    for place, number in enumerate(ordered):
        assert [each for each in ordered if is_lower(each, number)] == ordered[:place]
    assert not is_lower("0.2", "0.2.0")
