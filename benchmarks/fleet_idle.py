"""What a real agent puts on the wire between deployments, headers and TLS included.

It runs in a network namespace of its own, where the loopback interface counts nothing else.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import sdk
from benchmarks.report import Row, at_most
from benchmarks.scratch import scratch_home
from sdk.mqtt.events import Received
from sdk.mqtt.link import Link
from sdk.mqtt.mailbox import Mailbox
from sdk.protocol.broker import Broker
from sdk.protocol.channels import Channel
from sdk.protocol.topics import Topics
from tests.bundles import X, scaler
from tests.processes import Agent, eventually
from tests.system.rig import Rig, deploy
from tests.system.transfer.test_stock_broker import certify

DAYS = 31
# Assumed: a mobile link drops this often. Reports are as often as the agent sends its metrics.
RECONNECTIONS_A_DAY, REPORTS_A_DAY = 2, 4
_ETHERNET_HEADER_BYTES = 14
_SCENARIOS = {"idle": "Idle device", "app": "The same, with an app calling 5 times a second"}
NOT_RUN = Row("Idle device, a month", "at most 10 MB", "not run: it needs root and `ip`")


class IdleAgents(contextlib.ExitStack):
    """They wait for two minutes, and use next to no processor once `__enter__` has returned."""

    def __enter__(self) -> "IdleAgents":
        self._runs = {}
        if can_be_measured():
            for scenario in _SCENARIOS:
                command = ["unshare", "--net", sys.executable, "-m", __name__, scenario]
                run = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
                self._runs[scenario] = self.enter_context(run)
        for run in self._runs.values():
            run.stdout.readline()
        return self

    def rows(self) -> Iterator[Row]:
        if not self._runs:
            yield NOT_RUN
        for scenario, run in self._runs.items():
            yield month_row(_SCENARIOS[scenario], json.loads(run.stdout.readline()))


def can_be_measured() -> bool:
    return bool(shutil.which("unshare") and shutil.which("ip") and os.geteuid() == 0)


def month_row(title: str, seen: Mapping[str, float]) -> Row:
    daily = (
        seen["quiet"] * 86400 / seen["seconds"]
        + RECONNECTIONS_A_DAY * seen["connection"]
        + REPORTS_A_DAY * seen["report"]
    )
    what = (
        f"{title}, a month over TLS: {seen['quiet']} bytes in "
        f"{seen['seconds']:.0f} s, and daily {RECONNECTIONS_A_DAY} reconnections of "
        f"{seen['connection']:,} and {REPORTS_A_DAY} reports of {seen['report']:,}"
    )
    return at_most(what, DAYS * daily / 1e6, 10, "{:.1f} MB")


def measure(with_app: bool) -> dict[str, float]:
    with tls_rig() as rig:
        agent = rig.device()
        variants = {name: scaler(2) for name in ("onnx-fp32", "onnx-fp16", "onnx-int8")}
        if (outcome := deploy(rig.bundle(2, variants=variants))).state != "active":
            raise SystemExit(outcome.reason)
        events = count_events(rig, agent)
        os.environ["EDGE_STORE"] = agent.config.store
        model = sdk.load("scaler", follow=False) if with_app else None
        print("waiting", flush=True)
        return {**events, **count_quiet(rig, lambda: model and model.infer(X))}


def count_events(rig: Rig, agent: Agent) -> dict[str, float]:
    """The bytes of a report, and of a reconnection."""
    report = _bytes_of_a_report(rig)
    agent.stop()
    before = _settled_bytes()
    agent.start().wait_until_connected(times=2)
    return {"report": report, "connection": _settled_bytes(seconds=5) - before}


def count_quiet(rig: Rig, meanwhile: Callable[[], object] = lambda: None) -> dict[str, float]:
    """The bytes from now until the next keepalive."""
    pings, before, began = _pings(rig), _ip_bytes(), time.monotonic()
    while _pings(rig) == pings:
        meanwhile()
        time.sleep(0.2)
    return {"seconds": time.monotonic() - began, "quiet": _settled_bytes() - before}


@contextlib.contextmanager
def tls_rig() -> Iterator[Rig]:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with scratch_home() as folder, contextlib.chdir(folder), _certified_rig(folder) as rig:
        yield rig


def _certified_rig(folder: Path) -> Rig:
    authority = certify("ca")
    certify("server", authority)
    certify("client", authority)
    files = {"cafile": "ca.pem", "certfile": "server.pem", "keyfile": "server.key"}
    settings = [f"{setting} {folder / name}" for setting, name in files.items()]
    rig = Rig(folder, *settings, "require_certificate true", "log_type all")
    url = f"mqtts://127.0.0.1:{rig.mosquitto.port}"
    broker = Broker(url, ca="ca.pem", certificate="client.pem", private_key="client.key")
    rig.mosquitto.broker = broker.inlined()
    rig.fleet.set_broker(rig.mosquitto.broker)
    return rig


def _bytes_of_a_report(rig: Rig) -> int:
    """The agent's own report, sent over a link like the agent's."""
    broker, mailbox = rig.mosquitto.broker, Mailbox()
    topic = Topics(broker.prefix, rig.fleet.id).of("cam-1", Channel.REPORT)
    with contextlib.closing(Link(broker, "reader", [topic], mailbox)) as link:
        eventually(lambda: link.connected)
        report = eventually(lambda: isinstance(event := mailbox.get(1), Received) and event)
        before = _settled_bytes()
        link.publish(topic.replace("cam-1", "cam-2"), report.payload)
        return _settled_bytes() - before


def _pings(rig: Rig) -> int:
    return rig.mosquitto.log.count("Sending PINGRESP")


def _settled_bytes(seconds: float = 1) -> int:
    while True:
        count = _ip_bytes()
        time.sleep(seconds)
        if _ip_bytes() == count:
            return count


def _ip_bytes() -> int:
    """Of both directions."""
    size, packets = Path("/proc/net/dev").read_text().partition("lo:")[2].split()[:2]
    return int(size) - _ETHERNET_HEADER_BYTES * int(packets)


if __name__ == "__main__":
    print(json.dumps(measure(with_app=sys.argv[1] == "app")), flush=True)
