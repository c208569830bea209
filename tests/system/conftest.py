import pytest

from tests.system.rig import Rig


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path) as started:
        yield started


@pytest.fixture
def agent(rig, monkeypatch):
    """A running device named cam-1, whose store this process reads."""
    started = rig.device()
    monkeypatch.setenv("EDGE_STORE", started.config.store)
    return started
