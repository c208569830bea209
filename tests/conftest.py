import os

import pytest

from tests.tools import CACHE

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
os.environ.setdefault("EDGE_CACHE", str(CACHE))
# Few tests are about OpenVINO, and every deployment would wait for it.
os.environ.setdefault("EDGE_SKIP_RUNTIMES", "openvino")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the slow checks")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        slow = [item for item in items if item.get_closest_marker("full")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]


@pytest.fixture(autouse=True)
def edge_home(tmp_path_factory, monkeypatch):
    """No test reads or writes the user's own keys and models."""
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("EDGE_HOME", str(home))
    monkeypatch.delenv("EDGE_STORE", raising=False)
    return home
