"""What shared serving and live metrics add to a call, and what an idle agent holds."""

import argparse
import logging
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import psutil

import host_tools
import sdk
from benchmarks.report import Row, at_most, print_report, time_interleaved
from benchmarks.scratch import scratch_home
from sdk.base.paths import local_config, local_store
from sdk.base.process import python_command
from sdk.ipc.channel import is_served
from sdk.ipc.client import read_metrics
from sdk.limits import MIB
from sdk.runtimes.ort.session import import_runtime, open_session, session_options
from sdk.store.reader import Store
from tests.system.rig import Rig, deploy

# They compute next to nothing, so that the difference is not lost in the model's own noise.
MODELS = {
    "tiny": "g (float[1,4] x) => (float[1,4] y) { y = Relu(x) }",
    "pool": "g (float[1,3,224,224] x) => (float[1,3,1,1] y) { y = GlobalAveragePool(x) }",
    "map": "g (float[1,3,224,224] x) => (float[1,3,224,224] y) { y = Relu(x) }",
}
TITLES = {"tiny": "1x4 in and out", "pool": "1x3x224x224 in", "map": "1x3x224x224 in and out"}


def deploy_models(folder: Path) -> None:
    for name, graph in MODELS.items():
        path = folder / f"{name}.onnx"
        onnx.save(
            onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 13]> {graph}'), path
        )
        host_tools.deploy(path, variants=["onnx-fp32"])


@contextmanager
def standing_agent(store: Store) -> Iterator[None]:
    command = python_command("agent.cli", "run", "--config", str(local_config()))
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as agent:
        try:
            process = psutil.Process(agent.pid)
            quiet = 0
            while quiet < 6:  # Until it has tried the runtimes.
                if agent.poll() is not None:
                    raise SystemExit(f"The agent ended with status {agent.returncode}.")
                time.sleep(0.5)
                quiet = quiet + 1 if is_served(store) and not process.children() else 0
            yield
        finally:
            agent.terminate()


def added_seconds(calls: Mapping[str, Callable[[], object]], rounds: int) -> tuple[float, float]:
    """The first callable's median time, and how much longer the second takes."""
    base, other = time_interleaved(calls, rounds=rounds).values()
    return base.seconds, other.seconds - base.seconds


def compare(store: Store, name: str, rounds: int) -> Iterator[Row]:
    pointer = store.pointer(name)
    assert pointer is not None
    winner = pointer.active.race.passing[0]
    assert winner.threads is not None
    path = store.blobs.path(store.manifest(pointer.active.version).variant(winner.variant).file)
    ort = import_runtime()
    session = open_session(ort, str(path), session_options(ort, winner.threads, {}), [("cpu", {})])
    x = np.random.default_rng(0).random(session.get_inputs()[0].shape, np.float32)

    calls = {"bare": lambda: session.run(["y"], {"x": x}), "sdk": lambda: sdk.infer(name, x)}
    bare, added = added_seconds(calls, rounds)
    what = f"`sdk.infer` over `session.run` ({bare * 1e6:.0f} µs), {TITLES[name]}"
    yield at_most(what, added * 1e6, max(10, bare * 1e4), "{:.1f} µs")
    time.sleep(1)
    if not read_metrics(store)[name].calls:
        raise SystemExit("Live metrics did not reach the agent, so that timing shows nothing.")

    here, shared = sdk.load(name), sdk.load(name, shared=True)
    _, added = added_seconds(
        {"here": lambda: here.infer(x), "shared": lambda: shared.infer(x)}, rounds
    )
    yield at_most(f"Shared over in process, {TITLES[name]}", added * 1e3, 0.3, "{:.3f} ms")


def idle_agent() -> Row:
    with scratch_home() as folder, Rig(folder) as rig:
        agent = rig.device()
        deploy(rig.bundle(2))
        time.sleep(8)
        supervisor = psutil.Process(agent.process.pid)
        family = (supervisor, *supervisor.children(recursive=True))
        resident = sum(process.memory_info().rss for process in family) / MIB
    return at_most("Idle agent, connected, after a deployment", resident, 40, "{:.1f} MiB")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    with scratch_home() as folder:
        os.environ["EDGE_STORE"] = str(local_store())
        store = Store(local_store())
        deploy_models(folder)
        with standing_agent(store):
            rows = [row for name in MODELS for row in compare(store, name, rounds)]
        logging.disable()  # The loaded models would remark on their store's removal.
    return 0 if print_report("Serving", [*rows, idle_agent()]) else 1


if __name__ == "__main__":
    sys.exit(main())
