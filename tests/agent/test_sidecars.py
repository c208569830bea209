import sys

import psutil

from agent.sidecars import Sidecar
from sdk.store.reader import Store
from tests.processes import eventually

ENDS_TWICE = """
import os, sys
with open(os.environ["EDGE_STORE"] + "/starts", "a+") as file:
    print(os.getpid(), file=file)
    file.seek(0)
    if len(file.readlines()) < 3:
        sys.exit(3)
sys.stdin.read()
"""


def test_it_is_started_again_ever_more_slowly_and_ends_with_the_agent(tmp_path, caplog):
    starts = tmp_path / "starts"
    starts.touch()
    sidecar = Sidecar([sys.executable, "-c", ENDS_TWICE], Store(tmp_path))
    try:
        eventually(lambda: sidecar.keep_running() or len(starts.read_text().split()) == 3)
    finally:
        sidecar.stop()
    assert "status 3, and starts again in 0.5 s" in caplog.text
    assert "status 3, and starts again in 1 s" in caplog.text
    assert not psutil.pid_exists(int(starts.read_text().split()[-1]))
