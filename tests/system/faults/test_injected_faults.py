"""Kills, cuts, broker losses and full disks strike real agents at work. No app may notice.

EDGE_FAULTS sets the number of faults in the long run, and EDGE_FAULTS_SEED its seed.
"""

import json
import os
import subprocess
import time
from collections import Counter, defaultdict
from contextlib import ExitStack

import pytest

from sdk.base.process import python_command
from tests.processes import Process, eventually
from tests.system.faults.injection import DECK
from tests.system.faults.work import WORKS
from tests.tools import missing, program

FAULTS = int(os.environ.get("EDGE_FAULTS", "1000"))
SEED = os.environ.get("EDGE_FAULTS_SEED", "0")
# Several sites work at once, because each spends most of its time waiting for a fault to end.
MOST_SITES, LEAST_FAULTS_AT_A_SITE = 10, 25
# The shell stays to reap orphans, and every process of the site ends with it.
_IN_NAMESPACES = ("-rmnp", "--fork", "--kill-child", "--mount-proc", "sh", "-ec")
_BOOT = 'mount -t tmpfs run /run; "$@"; exit'


def inject(folder, faults, sites, seed):
    """Return the counts of all sites. Each checks its own calls, status and store."""
    isolated = [
        program("setpriv"),
        "--pdeathsig",
        "KILL",
        program("unshare"),
        *_IN_NAMESPACES,
        _BOOT,
        "sh",
    ]
    if subprocess.run([*isolated, program("ip"), "tuntap", "add", "mode", "tun"]).returncode:
        missing("the right to make namespaces")
    program("mosquitto")
    began, running = time.monotonic(), []
    with ExitStack() as stack:
        for number in range(sites):
            (own := folder / f"site-{number}").mkdir()
            arguments = (own, f"{seed}/{number}", len(range(number, faults, sites)))
            site = python_command("tests.system.faults.site", *map(str, arguments))
            # Each start of the agent would try the other runtimes too.
            env = {"EDGE_HOME": str(own / "home"), "EDGE_SKIP_RUNTIMES": "openvino litert ncnn"}
            running.append(Process([*isolated, *site], own / "site.log", env).start())
            stack.callback(running[-1].kill)

        def have_ended():
            for each in running:
                assert not each.process.poll(), f"{each.log_path}:\n{each.log[-6000:]}"
            return all(each.process.returncode == 0 for each in running)

        eventually(have_ended, timeout=3000)
    counts = defaultdict(Counter)
    for path in folder.glob("site-*/counts.json"):
        for title, found in json.loads(path.read_text()).items():
            counts[title].update(found)
    parts = (", ".join(f"{n:,} {key}" for key, n in it.most_common()) for it in counts.values())
    print(
        f"{counts['kinds'].total():,} faults in {time.monotonic() - began:.0f} s "
        f"(agents: {sites}, seed: {seed}), and no failed or wrong call: {'; '.join(parts)}"
    )
    assert counts["kinds"].total() == faults
    return counts


def test_a_few_faults_cost_no_call(tmp_path):
    assert inject(tmp_path, 6, 1, "few")["app"]["calls"] > 0


@pytest.mark.full
@pytest.mark.timeout(3100)
def test_faults_of_every_kind_in_every_work_cost_no_call(tmp_path):
    sites = max(1, min(FAULTS // LEAST_FAULTS_AT_A_SITE, MOST_SITES))
    counts = inject(tmp_path, FAULTS, sites, SEED)
    for kind, cards in DECK.items():
        assert counts["kinds"][kind] >= FAULTS * cards // sum(DECK.values()) // 2, kind
    for work in WORKS:
        assert counts["works"][work] >= FAULTS // 20, work
    assert counts["stages"]["before the switch"] >= FAULTS // 3
    assert counts["stages"]["after the switch"] >= FAULTS // 50
    assert counts["app"]["switches inside a snapshot"] >= FAULTS // 100
    assert counts["app"]["fresh loads"] >= FAULTS
