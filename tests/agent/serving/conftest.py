import pytest

from agent.serving.listener import Listener
from agent.state.store_writer import StoreWriter
from sdk.mqtt.mailbox import Mailbox
from tests.bundles import install


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Deeper than a socket address reaches, with `x * 2` deployed as "scaler"."""
    root = tmp_path / ("deep" * 30) / "store"
    install(root, 2)
    monkeypatch.setenv("EDGE_STORE", str(root))
    return StoreWriter(root)


@pytest.fixture
def open_desk(store):
    """Starts the agent's desk in this process; its workers are real."""
    desks = []

    def start(call_limit=60, **options):
        desks.append(Listener(store, Mailbox(), dict, call_limit, **options))
        desks[-1].start()
        return desks[-1]

    yield start
    for desk in desks:
        desk.stop()
