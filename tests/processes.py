"""Real brokers and agents, as processes that a test starts and ends."""

import json
import os
import secrets
import signal
import socket
import subprocess
import time
from pathlib import Path

from sdk.base.process import python_command
from sdk.protocol.broker import Broker
from sdk.setup.device_config import render_config
from sdk.store.reader import Store
from tests.tools import program

_RESERVED_PORTS = 64
_reservations = []


def eventually(condition, timeout=90):
    """Wait for `condition` and give its value. The limit is only there to end a failing test."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came to hold"
        time.sleep(0.05)
    return value


def free_port():
    """One that neither the system nor another test process hands out, while a server is down.

    It is below the range of clients' ports, and a UDP socket on the same number reserves it.
    """
    for _ in range(1000):
        port = 20_000 + secrets.randbelow(12_000)
        reservation = socket.socket(type=socket.SOCK_DGRAM)
        try:
            reservation.bind(("127.0.0.1", port))
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            reservation.close()
            continue
        _reservations.append(reservation)
        if len(_reservations) > _RESERVED_PORTS:
            _reservations.pop(0).close()
        return port
    raise OSError("no port is free")


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


class Process:
    def __init__(self, command, log, env=None):
        self.command, self.log_path, self.env = command, Path(log), env or {}
        self.process = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.stop()

    def start(self):
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                self.command, stdout=log, stderr=log, env={**os.environ, **self.env}
            )
        return self

    def stop(self, how=signal.SIGTERM):
        if self.process is not None:
            self.process.send_signal(how)
            try:
                self.process.wait(timeout=30)
            finally:
                self.process.kill()

    def kill(self):
        self.stop(signal.SIGKILL)

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")


class Mosquitto(Process):
    """On loopback, keeping nothing on disk: a restart loses every retained message."""

    def __init__(self, folder, *settings):
        self.port = free_port()
        self.broker = Broker.on_loopback(self.port)
        lines = [f"listener {self.port} 127.0.0.1", "allow_anonymous true", "set_tcp_nodelay true"]
        # As root it would become a user who cannot read the test's files.
        lines += ["user root"] * (os.geteuid() == 0)
        config = folder / f"mosquitto-{self.port}.conf"
        config.write_text("\n".join([*lines, *settings, ""]))
        super().__init__([program("mosquitto"), "-c", config], config.with_suffix(".log"))

    def start(self):
        super().start()
        eventually(lambda: is_listening(self.port) or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        return self


class Agent(Process):
    def __init__(self, config, folder, env=None, python=None, waits=None):
        """`waits` maps dotted names of the agent's time limits to shorter ones."""
        self.config, self.store = config, Store(Path(config.store))
        self.config_path = folder / f"{config.name}.toml"
        self.config_path.write_text(render_config(config))
        entry = ("tests.hurried_agent", json.dumps(waits)) if waits else ("agent.cli",)
        command = python_command(*entry, "run", "--config", str(self.config_path))
        command[0] = str(python or command[0])
        super().__init__(command, folder / f"{config.name}.log", env)

    def wait_until_connected(self, times=1):
        eventually(lambda: self.log.count("is connected to") >= times or self.process.poll())
        assert self.process.poll() is None, self.log
        return self


class Hub(Process):
    """`edge hub` for the test's fleet. With `own_broker` it runs Mosquitto, on loopback."""

    def __init__(self, folder, *, own_broker=False, **options):
        from host_tools.hub.setup import init_hub  # Devices' tests use this file too.

        address = f"127.0.0.1:{free_port()}" if own_broker else None
        self.config = init_hub(folder / "hub.toml", address=address, **options).config
        self.data = folder / "hub-data"
        command = python_command("host_tools.cli.main", "hub", "--config", str(self.config))
        super().__init__(command, folder / "hub.log", {"EDGE_HOME": str(folder / "no-home")})

    def start(self):
        before = self.log.count("is connected to") if self.log_path.exists() else 0
        super().start()
        eventually(lambda: self.log.count("is connected to") > before or self.process.poll())
        assert self.process.poll() is None, self.log
        return self

    @property
    def mosquitto_pid(self):
        return int((self.data / "mosquitto" / "pid").read_text())


def edge_agent(*arguments, status=0, env=None):
    command = python_command("agent.cli", *map(str, arguments))
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=580, env={**os.environ, **(env or {})}
    )
    assert "Traceback" not in result.stderr, result.stderr
    assert result.returncode == status, result.stdout + result.stderr
    return result
