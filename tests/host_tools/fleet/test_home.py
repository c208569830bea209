import pytest

from host_tools.artifacts.version_store import VersionStore
from host_tools.fleet.home import Fleet
from host_tools.fleet.local_device import local_device
from sdk.errors import InputError


def test_a_home_that_cannot_be_made_names_its_variable(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("EDGE_HOME", str(tmp_path / "file"))
    with pytest.raises(InputError, match="EDGE_HOME chooses"):
        Fleet.open()


@pytest.mark.parametrize("mode", [None, 0o755])
def test_a_home_is_private_whoever_made_it(tmp_path, monkeypatch, mode):
    monkeypatch.setenv("EDGE_HOME", str(home := tmp_path / "new/home"))
    Fleet.open()
    if mode:
        home.chmod(mode)
        Fleet.open()
    assert home.stat().st_mode & 0o777 == 0o700


def test_a_shared_folder_stays_open_and_what_is_kept_in_it_does_not(edge_home):
    edge_home.chmod(0o1777)
    fleet = Fleet.open()
    local_device(fleet)
    VersionStore(fleet)
    assert edge_home.stat().st_mode & 0o7777 == 0o1777
    stats = {path.name: path.stat() for path in edge_home.iterdir()}
    assert {name for name, it in stats.items() if it.st_size and it.st_mode & 0o077} == set()
    assert stats["roster.sqlite"].st_size
