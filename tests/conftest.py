import contextlib
import os
from pathlib import Path

import pytest

from tests.tools import CACHE

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
# Few tests are about OpenVINO, and every deployment would wait for it.
os.environ.setdefault("EDGE_SKIP_RUNTIMES", "openvino")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the slow checks")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        slow = [item for item in items if item.get_closest_marker("full")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]


@pytest.fixture(scope="session", autouse=True)
def edge_cache(tmp_path_factory):
    """Build steps are shared within this run only. The installed converters outlast it."""
    run = tmp_path_factory.getbasetemp()
    cache = (run.parent if "PYTEST_XDIST_WORKER" in os.environ else run) / "cache"
    cache.mkdir(exist_ok=True)
    for name in ("tflite-converter", "ncnn-converter"):
        lasting = Path(os.environ.get("EDGE_CACHE") or CACHE) / name
        lasting.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            (cache / name).symlink_to(lasting.absolute())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGE_CACHE", str(cache))
        yield


@pytest.fixture(autouse=True)
def edge_home(tmp_path_factory, monkeypatch):
    """No test reads or writes the user's own keys and models."""
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("EDGE_HOME", str(home))
    for name in ("STORE", "KEY", "KEY_FILE", "BLOBS_READ_KEY", "BLOBS_WRITE_KEY"):
        monkeypatch.delenv(f"EDGE_{name}", raising=False)
    return home
