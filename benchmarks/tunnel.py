"""How long a command takes to hear a device through the embedded broker and `ssh -R`.

python -m benchmarks.tunnel [--rounds N]
"""

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

from msgspec.structs import replace

from benchmarks.report import Row, at_most, print_report
from host_tools.connection.ssh.client import Ssh
from tests.processes import Agent, free_port
from tests.system.machines import openssh
from tests.system.transfer.test_tunnels import enrol, session


def measure(folder: Path, rounds: int) -> list[Row]:
    port = free_port()
    server = openssh.LoopbackServer(folder, port)
    os.environ["EDGE_HOME"] = str(folder / "home")
    hosts = {"cam-1": ["HostName 127.0.0.1", f"Port {port}"]}
    os.environ["PATH"] = openssh.client_path(folder, hosts)
    config = replace(enrol("cam-1", "cam-1"), store=str(folder / "store"))
    heard, logins = [], []
    with server, Agent(config, folder):
        for _ in range(rounds):
            # Until the agent is at its slowest rate of trying, and at any point between two tries.
            time.sleep(3 + random.random())
            began = time.perf_counter()
            Ssh("cam-1").run("true")
            logins.append(time.perf_counter() - began)
            began = time.perf_counter()
            with session() as held:
                if not held.peers["cam-1"].online:
                    raise SystemExit("The device did not answer.")
                heard.append(time.perf_counter() - began)
    return [
        at_most(f"Until the device has answered, slowest of {rounds}", max(heard), 3, "{:.2f} s"),
        Row("The same, median", "", f"{statistics.median(heard):.2f} s"),
        Row("A bare ssh login, median", "", f"{statistics.median(logins):.2f} s"),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        return not print_report("The ssh tunnel, on loopback", measure(Path(folder), rounds))


if __name__ == "__main__":
    sys.exit(main())
