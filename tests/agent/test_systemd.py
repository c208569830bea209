import os
import socket
import subprocess
import sys

from tests.tools import ROOT

TWO_SUPERVISORS = """
import os
from agent.systemd import Notifier
Notifier()
assert "NOTIFY_SOCKET" not in os.environ
Notifier().alive("")
"""


def test_the_supervisor_of_a_clone_that_was_just_admitted_still_feeds_the_watchdog():
    name = f"edgeship-test-{os.getpid()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{name}")
        env = {**os.environ, "NOTIFY_SOCKET": f"@{name}", "WATCHDOG_USEC": "4"}
        subprocess.run([sys.executable, "-c", TWO_SUPERVISORS], env=env, cwd=ROOT, check=True)
        assert systemd.recv(100, socket.MSG_DONTWAIT) == b"WATCHDOG=1"
