import sqlite3
from contextlib import ExitStack, closing

import pytest

from host_tools.fleet.events.log import EventLog


@pytest.fixture
def logs():
    """Makes empty histories."""
    with ExitStack() as stack:
        yield lambda: EventLog(
            stack.enter_context(closing(sqlite3.connect(":memory:", isolation_level=None)))
        )
