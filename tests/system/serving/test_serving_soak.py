"""Eight apps on shared serving, across 20 deployments and 20 killed workers.

It takes `EDGE_SOAK_SECONDS`, ten minutes by default, or as long as the deployments need.
"""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest

import host_tools
from sdk.limits import MIB
from tests.processes import eventually
from tests.serving import workers
from tests.system.rig import model_status
from tests.tools import ROOT

CLIENTS, ROUNDS = 8, 20
# It prints what it has seen whenever it gets a line.
CLIENT = """
import collections, json, select, sys, time, numpy as np, sdk
model, random = sdk.load("scaler", shared=True), np.random.default_rng(int(sys.argv[1]))
seen = collections.Counter()
while True:
    x = random.integers(1, 1000, (2 ** random.integers(0, 14), 4)).astype(np.float32)
    try:
        y, version = model.infer_with_version(x)
        factor = y[0, 0] / x[0, 0]
        seen[f"{version} {factor:g}" if np.array_equal(y, x * factor) else "wrong"] += 1
    except sdk.EdgeError as error:
        seen[type(error).__name__] += 1
    if select.select([sys.stdin], [], [], 0.002)[0]:
        if not sys.stdin.readline():
            break
        print(json.dumps(seen), flush=True)
"""


def seen_by(client):
    """A client that hangs never answers, and the test's time limit then fails it."""
    print(file=client.stdin, flush=True)
    return Counter(json.loads(client.stdout.readline()))


def holdings(pid):
    """Resident bytes, descriptors, and mappings of shared memory."""
    process, maps = psutil.Process(pid), Path(f"/proc/{pid}/maps").read_text()
    return process.memory_info().rss, process.num_fds(), maps.count("memfd:")


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_soak(rig, agent):
    seconds = float(os.environ.get("EDGE_SOAK_SECONDS", 600))
    deployed = []

    def deploy(factor):
        result = host_tools.deploy(rig.bundle(factor), devices=["cam-1"], timeout=300)
        assert result.devices[0].state == "active"
        deployed.append(f"{result.version} {factor}")

    def settled():
        eventually(lambda: all(deployed[-1] in seen_by(client) for client in clients))
        eventually(lambda: len(workers(agent.process.pid)) == 1)
        pids = [agent.process.pid, workers(agent.process.pid)[0].pid]
        return [holdings(pid) for pid in (*pids, *(client.pid for client in clients))]

    deploy(1)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT}
    clients = []
    for seed in range(CLIENTS):
        clients.append(
            rig.enter_context(subprocess.Popen([sys.executable, "-c", CLIENT, str(seed)], **pipes))
        )
        rig.callback(clients[-1].kill)
    began = time.monotonic()
    for number in range(1, ROUNDS + 1):
        deploy(number + 1)
        eventually(lambda: all(deployed[-1] in seen_by(client) for client in clients))
        max(workers(agent.process.pid), key=psutil.Process.create_time).kill()
        eventually(lambda: agent.log.count("ended with SIGKILL") == number)  # noqa: B023
        time.sleep(max(0, began + number * seconds / ROUNDS - time.monotonic()))
        if number == 3:
            early = settled()
    late = settled()

    seen = sum(map(seen_by, clients), Counter())
    lost = seen.pop("WorkerLostError", 0)
    print(f"{sum(seen.values())} answers, {lost} lost calls in {time.monotonic() - began:.0f} s")
    print(f"agent, worker, clients\nearly: {early}\nlate: {late}")
    assert set(seen) - set(deployed) == set()
    assert lost <= CLIENTS * ROUNDS
    assert model_status().state == "active"
    # The margins are for a connection or a replay that is under way: a leak grows with the rounds.
    for before, after in zip(early, late, strict=True):
        assert after[0] <= before[0] + 8 * MIB
        assert after[1] <= before[1] + 6
        assert after[2] <= before[2] + 4
