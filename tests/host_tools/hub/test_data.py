"""A data folder that the first release's hub wrote must open for ever."""

import shutil

import pytest

from host_tools.fleet.devices import all_devices
from host_tools.fleet.history import open_history
from host_tools.fleet.order_store import read_orders
from host_tools.hub.broker.certificates import read_revocations
from host_tools.hub.config import read_hub_config
from host_tools.hub.data import open_data
from host_tools.hub.pull import Pull
from host_tools.hub.storage import HubStorage
from sdk.errors import EdgeError
from tests.formats import FIRST, NEWER


@pytest.fixture
def config():
    return read_hub_config(FIRST / "hub.toml")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIRST / "hub-data", tmp_path / "hub-data")


def test_the_first_releases_folder_has_lost_nothing(folder, config):
    with open_data(folder, config) as hub, open_history(hub) as history:
        [device], [order] = all_devices(hub), read_orders(hub)
        assert b"scaler" in history.retained(device)[0]
        entry = order.given.entry
        assert Pull(HubStorage(folder / "versions", 10**6), entry.version, entry.catalog).complete
    revoked = read_revocations((folder / "mosquitto/revoked.der").read_bytes(), config.broker.ca)
    assert len(revoked.serials) == 1


def test_a_newer_folder_is_refused_untouched(folder, config):
    def contents():
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    (folder / "hub.json").write_text(f'{{"format": {NEWER}}}')
    before = contents()
    with pytest.raises(EdgeError, match=rf"format {NEWER}.*Upgrade"), open_data(folder, config):
        pass
    assert contents() == before
