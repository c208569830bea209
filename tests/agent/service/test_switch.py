"""Changing and removing an installation, with every system path moved into a test's folder."""

from contextlib import nullcontext

import pytest

from agent.service import removal, switch
from agent.service.switch import Setup
from sdk.errors import EdgeError

PATHS = (
    *("COMMAND", "PREVIOUS_CONFIG", "PROGRAMS", "STATE", "UNIT"),
    *("SYSTEM_CONFIG", "SYSTEM_ENVIRONMENT", "SYSTEM_UPGRADES"),
)


@pytest.fixture
def root(tmp_path, monkeypatch):
    doubles = {name: tmp_path / name for name in PATHS}
    doubles.update(SYSTEM_UPGRADES=tmp_path / "STATE/upgrades", UDEV_RULES={})
    doubles.update(run=lambda *_: "", succeeds=lambda *_: True, administering=nullcontext)
    for module in (switch, removal):
        for name in doubles.keys() & vars(module).keys():
            monkeypatch.setattr(module, name, doubles[name])
    monkeypatch.setattr("shutil.chown", lambda *_: None)
    monkeypatch.setattr("os.sync", lambda: None)
    return tmp_path


def test_no_power_cut_leaves_the_old_agent_with_a_unit_or_config_of_the_new(root, monkeypatch):
    """An older agent may lack the module that the unit starts, or refuse a new setting."""
    old, new = (Setup(root / name, name.encode(), name.encode()) for name in ("old", "new"))
    old.environment.mkdir()
    new.environment.mkdir()
    switch.SYSTEM_ENVIRONMENT.symlink_to(old.environment)
    switch.SYSTEM_CONFIG.write_bytes(old.config)
    switch.UNIT.write_bytes(old.unit)
    on_disk = []

    def fail():
        raise EdgeError("It did not come up.")

    monkeypatch.setattr("agent.service.unit.restart", fail)
    monkeypatch.setattr("os.fsync", lambda _: on_disk.append(Setup.in_service()))
    with pytest.raises(EdgeError):
        switch.switch(old, new)
    assert new in on_disk and on_disk[-1] == old
    assert {each for each in on_disk if each.environment == old.environment} == {old}


@pytest.mark.parametrize("link", ["upgrades", "upgrades/first/agents"])
def test_uninstalling_deletes_the_upgrades_and_follows_no_link_of_the_agents(root, link):
    kept = (root / "STATE/store/model", root / "elsewhere/file")
    for path in (*kept, root / "STATE" / link):
        path.parent.mkdir(parents=True, exist_ok=True)
    for path in kept:
        path.touch()
    (root / "STATE" / link).symlink_to(root / "elsewhere")
    assert removal.uninstall(purge=False).removed == (str(root / "STATE/upgrades"),)
    assert [path.name for path in (root / "STATE").iterdir()] == ["store"]
    assert all(path.exists() for path in kept)
