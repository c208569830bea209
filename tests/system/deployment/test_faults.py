"""Things that go wrong in the field. A good version must serve throughout."""

import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

import host_tools
import sdk
from host_tools.artifacts.version_store import VersionStore
from sdk.limits import PIECE_BYTES
from tests.bundles import X
from tests.processes import eventually
from tests.system.rig import deploy, factor_served, model_status
from tests.tools import ROOT, program

MEGABYTE = 1_000_000
# What a board with no battery has: the time of day is the time since it booted.
CLOCK_IN_1970 = """
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
int clock_gettime(clockid_t clock, struct timespec *now) {
    return syscall(SYS_clock_gettime, clock == CLOCK_REALTIME ? CLOCK_MONOTONIC : clock, now);
}
"""
# Stands in for a driver that is not up yet, and for an engine that takes half an hour to build.
GATED_RUNTIME = """
import os, pathlib, sys, time
if "sdk.base.process" in sys.argv:
    import onnxruntime
    here = pathlib.Path(__file__).parent

    class Session(onnxruntime.InferenceSession):
        def __init__(self, model, *arguments, **options):
            if (here / "gate").read_text() == "crash":
                os.abort()
            if isinstance(model, str) and b"slow to load" in open(model, "rb").read():
                with open(here / "loads", "a") as loads:
                    loads.write(".")
                time.sleep(600)
            super().__init__(model, *arguments, **options)

    onnxruntime.InferenceSession = Session
"""
KILLED_DECODER = """
import os, pathlib, sys
if "sdk.base.process" in sys.argv:
    from sdk.transfer import codec
    fuse, decode = pathlib.Path(__file__).with_name("fuse"), codec.decode

    def killed_in_its_first_delta(encoded, out, size, base):
        if base and fuse.exists():
            fuse.unlink()
            os.kill(os.getpid(), 9)
        decode(encoded, out, size, base)

    codec.decode = killed_in_its_first_delta
"""
STALLING_HOST = """
import sys
from tests.system.deployment.test_faults import MEGABYTE, deploy, stalling_after
with stalling_after(4 * MEGABYTE):
    deploy(sys.argv[1])
"""


def gated_runtime(folder, state):
    site = folder / "site"
    site.mkdir()
    for name, text in (("sitecustomize.py", GATED_RUNTIME), ("gate", state), ("loads", "")):
        (site / name).write_text(text)
    return {"PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": "1"}, site / "gate"


def downloaded(agent):
    sizes = []
    for path in agent.store.partial.glob("*/*"):
        try:
            sizes.append(path.stat().st_size)
        except FileNotFoundError:
            continue
    return max(sizes, default=0)


@contextmanager
def stalling_after(size):
    """This host sends no more of a file, so that a transfer is still under way however late."""
    pieces = VersionStore.pieces

    def first_pieces(version_store, want):
        return [each for each in pieces(version_store, want) if each.number * PIECE_BYTES <= size]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(VersionStore, "pieces", first_pieces)
        yield


def test_a_broker_that_restarts_without_its_state_only_delays_a_transfer(rig, agent):
    deploy(rig.bundle(2))
    with ThreadPoolExecutor(1) as pool:
        with stalling_after(4 * MEGABYTE):
            update = pool.submit(deploy, rig.bundle(3, padding=os.urandom(8 * MEGABYTE)))
            eventually(lambda: downloaded(agent) > 4 * MEGABYTE)
            rig.mosquitto.kill()
        eventually(lambda: "not connected" in agent.log)
        assert factor_served() == 2
        rig.mosquitto.start()
    assert update.result().state == "active"
    assert update.result().bytes_received < 10 * MEGABYTE
    assert factor_served() == 3


def test_a_transfer_resumes_from_disk_after_both_ends_are_killed(rig, monkeypatch):
    agent = rig.device(waits={"agent.transfer.pace._MIN_TIMEOUT": 3})
    monkeypatch.setenv("EDGE_STORE", agent.config.store)
    deploy(rig.bundle(2))
    update = rig.bundle(3, padding=os.urandom(8 * MEGABYTE))
    with subprocess.Popen([sys.executable, "-c", STALLING_HOST, update], cwd=ROOT) as host:
        eventually(lambda: downloaded(agent) > 4 * MEGABYTE)
        host.kill()
    eventually(lambda: "No host is sending" in agent.log)
    agent.kill()
    held = downloaded(agent)
    assert factor_served() == 2

    agent.start()
    outcome = deploy(update)
    assert (outcome.state, factor_served()) == ("active", 3)
    assert outcome.bytes_received < 9 * MEGABYTE - held


def test_a_killed_decoder_does_not_cost_the_whole_file(rig):
    (rig.folder / "sitecustomize.py").write_text(KILLED_DECODER)
    (fuse := rig.folder / "fuse").touch()
    rig.device(env={"PYTHONPATH": f"{rig.folder}:{ROOT}"})
    weights = os.urandom(MEGABYTE)
    deploy(rig.bundle(2, padding=weights))
    outcome = deploy(rig.bundle(3, padding=weights))
    assert (outcome.state, fuse.exists()) == ("active", False)
    assert outcome.bytes_received < MEGABYTE / 10


def test_a_full_disk_is_reported_and_the_deployment_goes_on_when_there_is_room(rig, monkeypatch):
    agent = rig.enrol()
    agent.store.root.mkdir()
    mount = f'mount -t tmpfs -o size=48m none {shlex.quote(agent.config.store)} && exec "$@"'
    agent.command = [program("unshare"), "-rm", "sh", "-c", mount, "sh", *agent.command]
    agent.start().wait_until_connected()
    store = Path(f"/proc/{agent.process.pid}/root{agent.config.store}")
    monkeypatch.setenv("EDGE_STORE", str(store))
    deploy(rig.bundle(2))

    with pytest.raises(OSError, match="No space"):
        (store / "ballast").write_bytes(bytes(64 * MEGABYTE))
    with ThreadPoolExecutor(1) as pool:
        update = pool.submit(deploy, rig.bundle(3))
        eventually(lambda: "disk is too full" in (model_status().reason or ""))
        assert (model_status().state, factor_served()) == ("pending", 2)
        (store / "ballast").unlink()
    assert (update.result().state, factor_served()) == ("active", 3)


def test_a_clock_in_1970_changes_nothing(rig, agent):
    source, library = rig.folder / "clock.c", rig.folder / "clock.so"
    source.write_text(CLOCK_IN_1970)
    subprocess.run([program("gcc"), "-shared", "-fPIC", "-o", library, source], check=True)
    deploy(rig.bundle(2))
    agent.stop()
    agent.env = {"LD_PRELOAD": str(library)}
    agent.start()
    assert (deploy(rig.bundle(3)).state, factor_served()) == ("active", 3)
    assert host_tools.logs("cam-1").lines[-1].startswith("19")


def test_a_corrupted_file_is_reported_and_fetched_again(rig, monkeypatch):
    agent = rig.device(waits={"agent.deployment.reconciler._CHECK_SECONDS": 0.5})
    monkeypatch.setenv("EDGE_STORE", agent.config.store)
    deploy(rig.bundle(2))
    bundle = rig.bundle(3)
    deploy(bundle)
    app = sdk.load("scaler")
    [variant] = agent.store.manifest(agent.store.pointer("scaler").active.version).variants
    path = agent.store.blobs.path(variant.file)
    path.write_bytes(path.read_bytes().replace(b"\x00\x00\x40\x40", b"\x00\x00\x40\x41"))
    restarted_app = sdk.load("scaler")
    assert (app.infer(X)[0, 0], restarted_app.infer(X)[0, 0]) == (3, 2)

    eventually(lambda: "is damaged" in agent.log)
    assert "stored file of onnx-fp32" in model_status().problem
    assert model_status().state == "damaged"
    assert deploy(bundle).state == "active"
    assert model_status().problem is None
    eventually(lambda: restarted_app.infer(X)[0, 0] == 3)
    assert restarted_app.fallback is None


def test_a_wiped_store_is_filled_again(rig, agent):
    bundle = rig.bundle(2)
    deploy(bundle)
    agent.stop()
    agent.start().wait_until_connected(2)
    assert model_status().state == "active"
    agent.stop()
    agent.store.root.rename(rig.folder / "gone")
    agent.start()
    assert (deploy(bundle).state, factor_served()) == ("active", 2)


def test_a_runtime_that_failed_once_is_tried_again(rig):
    env, gate = gated_runtime(rig.folder, "crash")
    rig.device(env=env)
    assert "crashed" in deploy(rig.bundle(2)).reason
    gate.write_text("open")
    assert deploy(rig.bundle(2)).state == "active"
    gate.write_text("crash")
    assert not host_tools.doctor(devices=["cam-1"]).healthy


def test_a_long_build_survives_a_repeat_and_gives_way_to_a_rollback(rig, monkeypatch):
    env, gate = gated_runtime(rig.folder, "open")
    agent, loads = rig.device(env=env), gate.with_name("loads")
    monkeypatch.setenv("EDGE_STORE", agent.config.store)
    deploy(rig.bundle(2))
    deploy(rig.bundle(3))
    slow = rig.bundle(4, name="slow", padding=b"slow to load")

    def deploy_until_it_loads():
        def stop(text):
            if "checking onnx-fp32" in text and loads.read_text():
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            deploy(slow, progress=stop)

    deploy_until_it_loads()
    deploy_until_it_loads()
    assert "checking onnx-fp32" in host_tools.status().devices[0].models[1].reason
    assert host_tools.rollback("scaler").succeeded
    assert factor_served() == 2
    # Once for both commands, and once more after the rollback.
    eventually(lambda: len(loads.read_text()) >= 2)
    assert loads.read_text() == ".."


def test_two_hosts_at_once_lose_nothing(rig, agent):
    bundles = {name: rig.bundle(factor, name=name) for factor, name in enumerate("ab", 2)}
    with ThreadPoolExecutor(2) as pool:
        assert [each.state for each in pool.map(deploy, bundles.values())] == ["active"] * 2
        assert (factor_served("a"), factor_served("b")) == (2, 3)
        rivals = list(pool.map(deploy, [rig.bundle(4), rig.bundle(5)]))
    assert {each.state for each in rivals} <= {"active", "superseded"}
    assert rivals[int(factor_served()) - 4].state == "active"
