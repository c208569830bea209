"""An agent under the launcher, with neither systemd nor root, and wheels to upgrade it with."""

import io
import secrets
import signal
import threading
import zipfile

from agent.upgrades.record import UpgradeFolder
from sdk.base.process import python_command
from sdk.setup.wheel import WHEEL_NAME, own_wheel
from sdk.version import VERSION
from tests.processes import Agent

# Text for the end of `agent/cli.py`.
CRASHES = "raise RuntimeError('this agent is broken')"
HANGS = "import time; time.sleep(3600)"
CANNOT_CONNECT = "import sdk.mqtt.link as link; link.Link.publish = lambda *a, **k: False"


class LaunchedAgent(Agent):
    """Starts again whenever it ends, as under `Restart=always`. `kill` is a power cut."""

    def __init__(self, config, folder, env=None, trial_seconds=None):
        limit = {"EDGE_TRIAL_SECONDS": str(trial_seconds)} if trial_seconds else {}
        super().__init__(config, folder, {**(env or {}), **limit})
        self._prefix = folder / f"{config.name}-prefix"
        self._stopping, self._keeper = threading.Event(), None
        self.install()

    def install(self):
        """Do what an installation over ssh does to the launcher. It counts from the next start."""
        environment = self._prefix / "environments" / secrets.token_hex(4)
        environment.mkdir(parents=True)
        (environment / WHEEL_NAME).write_bytes(own_wheel())
        upgrades = self._prefix / "upgrades"
        self.upgrades = UpgradeFolder(upgrades / environment.name)
        options = ("--config", self.config_path, "--environment", environment)
        words = map(str, (*options, "--upgrades", upgrades))
        self.command = python_command("agent.upgrades.launcher", *words)

    def start(self):
        self._stopping.clear()
        super().start()
        self._keeper = threading.Thread(target=self._keep_running, daemon=True)
        self._keeper.start()
        return self

    def stop(self, how=signal.SIGTERM):
        self._stopping.set()
        if self._keeper is not None:
            self._keeper.join()
        super().stop(how)

    def _keep_running(self):
        while not self._stopping.wait(0.1):
            if self.process.poll() is not None:
                super().start()


def agent_wheel(folder, number=VERSION, append=None, files=None):
    """Write a wheel of this edgeship that differs from every other, and return its path.

    `append` is code for the end of `agent/cli.py`, and `files` adds or replaces whole files.
    """
    with zipfile.ZipFile(io.BytesIO(own_wheel())) as own:
        # The agent needs none of the host's files, and they would double the time.
        names = (name for name in own.namelist() if not name.startswith("host_tools/"))
        content = {name.replace(f"-{VERSION}.", f"-{number}."): own.read(name) for name in names}
    for name in ("sdk/version.py", f"edgeship-{number}.dist-info/METADATA"):
        for form in ('VERSION = "{}"', "\nVersion: {}\n"):
            old, new = (form.format(each).encode() for each in (VERSION, number))
            content[name] = content[name].replace(old, new)
    mark = secrets.token_hex(4)
    content["agent/cli.py"] += f"\n{append or ''}\n# {mark}\n".encode()
    path = folder / mark / f"edgeship-{number}-py3-none-any.whl"
    path.parent.mkdir()
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as wheel:
        for name, data in {**content, **(files or {})}.items():
            wheel.writestr(name, data)
    return path
