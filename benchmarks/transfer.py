"""What crosses the link, and how fast. The bad link needs root, for network namespaces."""

import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from agent.link.uplink import client_id
from benchmarks.finetune import fine_tuned_pair, patch_from_bytes
from benchmarks.report import Row, at_least, at_most, print_report
from benchmarks.scratch import scratch_home
from sdk.base.text import format_size
from sdk.limits import KIB, MIB, PIECE_BYTES, PIECES_IN_FLIGHT
from tests.system.bad_link import deploy_across
from tests.system.rig import Rig, deploy


def updates() -> Iterator[Row]:
    pair = fine_tuned_pair()
    with scratch_home() as folder, Rig(folder, "log_type all") as rig:
        agent = rig.device()

        def deploy_and_count(model: Path) -> tuple[int, int, Path, str]:
            """MQTT payload to and from the device, as the broker logged it; and the winner."""
            logged = len(rig.mosquitto.log)
            winner = deploy(model, name="model", samples=pair.samples).selected.variant
            log, client = rig.mosquitto.log[logged:], client_id(agent.config)
            down, up = (
                sum(map(int, re.findall(rf"PUBLISH {way} {client} .*\((\d+) bytes", log)))
                for way in ("to", "from")
            )
            if not (down and up):
                raise SystemExit(f"Mosquitto's log shows no messages of {client} to count.")
            manifest = agent.store.manifest(agent.store.pointer("model").active.version)
            return down, up, agent.store.blobs.path(manifest.variant(winner).file), winner

        _, _, old, _ = deploy_and_count(pair.before)
        down, up, new, winner = deploy_and_count(pair.after)
        accuracy = f"{pair.accuracy_before}% to {pair.accuracy_after}%"
        what = (
            f"Update after a fine-tune ({accuracy}, {winner}, {format_size(down + up)} both ways)"
        )
        share = (down + up) / pair.after.stat().st_size
        yield at_most(f"{what}, against the fp32 file", share, 0.06, "{:.1%}")
        patch = patch_from_bytes(new, old)
        what = f"The same, against `zstd --patch-from` on the winner ({format_size(patch)})"
        yield at_most(what, (down + up) / patch, 1, "{:.0%}")
        down, up, _, _ = deploy_and_count(pair.after)
        what = f"The same model again, both ways ({format_size(down)} to the device)"
        yield at_most(what, (down + up) / 1000, 10, "{:.1f} kB")


def transfer(size: int) -> tuple[float, float, float]:
    """MB/s of ours and of bare paho-mqtt, and the supervisor's peak MiB."""
    with scratch_home() as folder, Rig(folder) as rig, ThreadPoolExecutor(1) as pool:
        agent = rig.device()
        deployment = pool.submit(deploy, rig.bundle(2, padding=os.urandom(size)))
        growth: dict[int, float] = {}
        while not deployment.done():
            time.sleep(0.01)
            with suppress(FileNotFoundError):
                for path in agent.store.partial.glob("*/" + "[0-9a-f]" * 64):
                    if (held := path.stat().st_size) > MIB:
                        growth.setdefault(held, time.monotonic())
        if deployment.result().state != "active":
            raise SystemExit(deployment.result().reason)
        first, last = min(growth), max(growth)
        status = Path(f"/proc/{agent.process.pid}/status").read_text()
        peak = int(status.partition("VmHWM:")[2].split()[0]) * KIB / MIB
        ours = (last - first) / 1e6 / (growth[last] - growth[first])
        return ours, bare_paho(rig.mosquitto.port, size), peak


def bare_paho(port: int, size: int) -> float:
    """The same pieces and window from one client to itself, with no hashing and no disk."""
    window, subscribed = threading.Semaphore(PIECES_IN_FLIGHT), threading.Event()
    client = Client(CallbackAPIVersion.VERSION2)
    client.on_message = lambda *_: window.release()
    client.on_subscribe = lambda *_: subscribed.set()
    client.connect("127.0.0.1", port)
    client.subscribe("bare", qos=1)
    client.loop_start()
    subscribed.wait(10)
    piece, began = os.urandom(PIECE_BYTES), time.monotonic()
    for _ in range(size // PIECE_BYTES):
        window.acquire(timeout=10)
        client.publish("bare", piece, qos=1)
    seconds = time.monotonic() - began
    client.disconnect()
    client.loop_stop()
    return size / 1e6 / seconds


def rows() -> Iterator[Row]:
    yield from updates()
    (_, _, small), (ours, bare, large) = transfer(50_000_000), transfer(500_000_000)
    what = f"500 MB through Mosquitto on loopback ({ours / bare:.2f}x bare paho-mqtt)"
    yield at_least(what, ours, 50, "{:.0f} MB/s")
    what = f"Supervisor's peak memory, 500 MB against 50 MB ({large:.1f} and {small:.1f} MiB)"
    yield at_most(what, large / small, 1.05)
    if "--no-bad-link" not in sys.argv:
        with scratch_home() as folder:
            crossing = deploy_across(folder, size=12_000_000)
        what = f"12 MB, 200 ms round trip, 2% loss, two cuts: {crossing.state}"
        yield at_most(
            f"{what} in {crossing.seconds:.0f} s; sent again", crossing.sent_again, 0.05, "{:.1%}"
        )


if __name__ == "__main__":
    sys.exit(0 if print_report("Transfer", rows()) else 1)
