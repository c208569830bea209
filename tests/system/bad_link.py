"""A deployment across a slow, lossy link that is cut twice, between two network namespaces."""

import ctypes
import fcntl
import json
import os
import random
import re
import secrets
import select
import struct
import subprocess
import threading
import time
from collections import deque
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from host_tools.fleet.devices import Device, new_config, register
from host_tools.fleet.home import Fleet
from sdk.base.process import python_command
from sdk.bundle.signing import SigningKey
from sdk.protocol.broker import Broker
from tests.processes import Agent, Process, eventually
from tests.system.rig import scaler_bundle
from tests.tools import missing, program

HOST, _DEVICE = "10.77.0.1", "10.77.0.2"
_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


class Crossing(NamedTuple):
    state: str
    seconds: float
    reconnections: int
    # Piece bytes that the host sent beyond the file's own, as a share of those.
    sent_again: float


class Wire(ExitStack):
    """Carries IP packets between two new namespaces. (Not every kernel has netem.)"""

    def __init__(self, round_trip, loss):
        super().__init__()
        if os.geteuid() != 0:
            missing("root, for network namespaces,")
        self.is_cut = False
        self._delay, self._loss = round_trip / 2, loss
        self._stop = threading.Event()
        self.host, host_end = self._namespace(HOST)
        self.device, device_end = self._namespace(_DEVICE)
        ends = {host_end: device_end, device_end: host_end}
        thread = threading.Thread(target=self._carry, args=(ends,))
        thread.start()
        self.callback(thread.join)
        self.callback(self._stop.set)

    def move_to_host(self):
        """Put this thread at the host's end, with the threads and processes that it starts."""
        with Path("/run/netns", self.host[-1]).open() as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0

    def _namespace(self, address):
        name, ip = f"edge{secrets.token_hex(4)}", program("ip")
        subprocess.run([ip, "netns", "add", name], check=True)
        self.callback(subprocess.run, [ip, "netns", "delete", name])
        end = os.open("/dev/net/tun", os.O_RDWR)
        self.callback(os.close, end)
        fcntl.ioctl(end, _TUNSETIFF, struct.pack("16sH", name.encode(), _TUN_WITHOUT_HEADER))
        subprocess.run([ip, "link", "set", name, "netns", name], check=True)
        for step in (f"addr add {address}/24 dev {name}", f"link set {name} up", "link set lo up"):
            subprocess.run([ip, "-n", name, *step.split()], check=True)
        return [ip, "netns", "exec", name], end

    def _carry(self, ends):
        dice, under_way = random.Random(0), deque()
        while not self._stop.is_set():
            wait = under_way[0][0] - time.monotonic() if under_way else 0.1
            for end in select.select(list(ends), [], [], max(wait, 0))[0]:
                packet = os.read(end, 65536)
                if not self.is_cut and dice.random() >= self._loss:
                    under_way.append((time.monotonic() + self._delay, ends[end], packet))
            while under_way and under_way[0][0] <= time.monotonic():
                os.write(*under_way.popleft()[1:])


def deploy_across(folder, size, round_trip=0.2, loss=0.02, keepalive=15):
    """Each cut outlasts the keepalive, so both ends give the connection up."""
    with Wire(round_trip, loss) as wire, ExitStack() as stack:
        settings = "user root\nlistener 1883\nallow_anonymous true\nlog_type all\n"
        (folder / "mosquitto.conf").write_text(settings)
        command = [*wire.host, program("mosquitto"), "-c", folder / "mosquitto.conf"]
        mosquitto = stack.enter_context(Process(command, folder / "mosquitto.log"))
        fleet = Fleet.open()
        fleet.set_broker(Broker.on_loopback(1883))
        broker = Broker(f"mqtt://{HOST}", allow_plaintext=True, keepalive=keepalive)
        config = replace(new_config(fleet, "far", broker), store=str(folder / "store"))
        register(fleet, Device("far", SigningKey(config.device_key).public, "local", {}))
        agent = Agent(config, folder)
        agent.command = [*wire.device, *agent.command]
        stack.enter_context(agent).wait_until_connected()

        def sent():
            sizes = re.findall(r"Received PUBLISH .*/piece', \.\.\. \((\d+) bytes", mosquitto.log)
            return sum(map(int, sizes))

        bundle = scaler_bundle(folder, 2, padding=os.urandom(size))
        deploy = python_command("host_tools.cli.main", "deploy", str(bundle), "--device", "far")
        began = time.monotonic()
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        host = stack.enter_context(subprocess.Popen([*wire.host, *deploy, "--json"], **pipes))
        stack.callback(host.kill)
        for cut in (1, 2):
            eventually(lambda: sent() > cut * size / 3, timeout=600)  # noqa: B023
            wire.is_cut = True
            eventually(lambda: agent.log.count("connection was lost") >= cut)  # noqa: B023
            wire.is_cut = False
        [device] = json.loads(host.communicate(timeout=900)[0])["devices"]
        reconnections = agent.log.count("is connected to") - 1
        return Crossing(device["state"], time.monotonic() - began, reconnections, sent() / size - 1)
