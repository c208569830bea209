"""The service's first process: it chooses the agent to run, verifies it, and becomes it.

It belongs to the installation that root made, and runs as the service's user. It imports nothing
from an upgrade, and whatever goes wrong here, it still starts the agent that it came with.
"""

from __future__ import annotations

import argparse
import hashlib
import math
import os
import secrets
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import msgspec
from msgspec.structs import replace

from agent.upgrades import checkpoint, packages
from agent.upgrades.record import (
    LAUNCH_VARIABLE,
    Failure,
    Launch,
    Record,
    Staged,
    Trial,
    UpgradeFolder,
)
from agent.upgrades.verification import Device, read_device, verify_upgrade
from sdk.base.files import TEMPORARY_SUFFIX, sha256_of_file, sync_folder
from sdk.base.paths import SYSTEM_UPGRADES
from sdk.base.text import one_line
from sdk.bundle.signing import Signed
from sdk.errors import EdgeError
from sdk.hardware.sysfs import read_text
from sdk.limits import MAX_FAILED_STARTS, MAX_TRIAL_SECONDS, MAX_TRIAL_STARTS
from sdk.setup.wheel import WHEEL_NAME
from sdk.store.reader import Store

_FALLEN_BACK = "The agent that was installed over ssh runs in its place."
_AGAIN = "Run `edge device upgrade` again."


def main() -> NoReturn:
    parser = argparse.ArgumentParser(description="Run the agent, or its verified upgrade.")
    parser.add_argument("--config", type=Path, required=True)
    parser.add_argument("--environment", type=Path, default=Path(sys.prefix))
    parser.add_argument("--upgrades", type=Path, default=SYSTEM_UPGRADES)
    arguments = parser.parse_args()
    code, note = Path(__file__).resolve().parents[2], Path(os.devnull)
    os.environ.pop(LAUNCH_VARIABLE, None)
    try:
        launcher = Launcher(arguments.config, arguments.environment.resolve(), arguments.upgrades)
        launch = launcher.choose()
    except Exception as error:
        _say(f"Upgrades are off until the next start: {error}")
    else:
        os.environ[LAUNCH_VARIABLE] = msgspec.json.encode(launch).decode()
        code = launcher.folder.site(launch.version) if launch.version else code
        if launch.on_trial:
            note = launcher.folder.trouble
            # The alarm outlives `exec`, so the kernel ends a trial even if the agent hangs.
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(launcher.seconds_left())
    # Not through the link to the current environment, which an installation moves.
    python = Path(sys.executable).parent.resolve() / Path(sys.executable).name
    start = Path(__file__).resolve().with_name("start.py")
    command = (python, start, code, note, "agent.cli", "run", "--config", arguments.config)
    os.execv(python, [str(word) for word in command])


class Launcher:
    def __init__(self, config: Path, environment: Path, upgrades: Path) -> None:
        # Each installation has a folder with a new random name, and starts without upgrades.
        self.folder = UpgradeFolder(upgrades / environment.name)
        self._config = config
        record, problem = self.folder.read(), None
        if record is None:
            if any(self.folder.agents.glob("*")):
                problem = f"The record of the agent's upgrade is lost. {_FALLEN_BACK} {_AGAIN}"
            record = Record(nonce=secrets.token_hex(16))
            for each in (self.folder.wheels, self.folder.agents):
                each.mkdir(parents=True, exist_ok=True)
            self.folder.write(record)
            sync_folder(upgrades)
            sync_folder(upgrades.parent)
        for path in self.folder.root.glob(f".*{TEMPORARY_SUFFIX}"):
            with suppress(OSError):
                path.unlink()
        boot = read_text(Path("/proc/sys/kernel/random/boot_id"))
        if boot != record.boot:
            trial = record.trial and replace(record.trial, deadline=None)
            record = replace(record, boot=boot, trial=trial, failed_starts=0)
        self._record = record
        name = hashlib.sha256(os.fsencode(f"{environment.name} {record.nonce}")).hexdigest()[:16]
        wheel = environment / WHEEL_NAME
        self._installed = Launch(
            folder=str(self.folder.root),
            platform=packages.describe(name),
            build=sha256_of_file(wheel) if wheel.exists() else None,
            problem=problem,
        )

    def choose(self) -> Launch:
        if (trial := self._record.trial) is not None:
            try:
                return self._begin(trial)
            except Exception as error:
                self._fail(trial, one_line(error))
        if (confirmed := self._record.confirmed) is None:
            return self._installed
        failed = self._record.failed_starts
        with suppress(OSError):  # A full disk must not cost the device its agent.
            self._save(failed_starts=(failed + 1) % (MAX_FAILED_STARTS + 1))
        if failed >= MAX_FAILED_STARTS:
            why = f"ended {failed} times in a row, soon after it started"
            return self._fall_back(f"{why}. {_FALLEN_BACK} A restart tries the upgrade again.")
        try:
            # A later revocation does not count here, or it would downgrade a whole fleet.
            return self._verified(confirmed, ())
        except Exception as error:
            return self._fall_back(f"is refused: {one_line(error)}. {_FALLEN_BACK} {_AGAIN}")

    def seconds_left(self) -> int:
        assert self._record.trial is not None and self._record.trial.deadline is not None
        return max(1, math.ceil(self._record.trial.deadline - time.monotonic()))

    def _begin(self, trial: Trial) -> Launch:
        """Count a start of the agent on trial, or raise why its trial is over."""
        limit = float(os.environ.get("EDGE_TRIAL_SECONDS", MAX_TRIAL_SECONDS)) + 2 * trial.seconds
        trouble = self.folder.last_trouble()
        if trial.ended is not None:
            raise EdgeError(trial.ended)
        if trial.deadline is not None and time.monotonic() >= trial.deadline:
            why = trouble or "It hung while it started."
            raise EdgeError(f"The new agent did not pass its trial within {limit:.0f} s. {why}")
        if trial.starts >= MAX_TRIAL_STARTS:
            raise EdgeError(
                f"The new agent ended, or lost its power, at each of {trial.starts} starts. "
                f"{trouble}"
            )
        try:
            if trial.starts == 0:
                device = self._device()
                self.folder.trouble.unlink(missing_ok=True)
                checkpoint.save(self.folder.checkpoint, Store(device.store), [device.identity])
            # Counted first, or a launcher that is killed while it verifies would try for ever.
            self._save(trial=(trial := replace(trial, starts=trial.starts + 1)))
            launch = self._verified(trial.staged, self._record.keys)
            if trial.deadline is None:
                self._save(trial=replace(trial, deadline=time.monotonic() + limit))
        except (EdgeError, OSError) as cause:
            raise EdgeError(f"The new agent was not started: {one_line(cause)}.") from cause
        return replace(launch, on_trial=True)

    def _fail(self, trial: Trial, reason: str) -> None:
        _say(f"{reason} The old agent comes back.")
        try:
            for path in checkpoint.restore(self.folder.checkpoint) if trial.starts else ():
                _say(f"{path} is put back as it was before the trial.")
            self._save(trial=None, failure=Failure(trial.staged.version, reason))
        except OSError as error:  # The next start does it again.
            _say(f"The end of the trial cannot be recorded: {error}")

    def _verified(self, staged: Staged, later_keys: tuple[Signed, ...]) -> Launch:
        installation = self._installed.platform.installation
        upgrade = verify_upgrade(self.folder, staged, self._device(), installation, later_keys)
        return replace(self._installed, version=staged.version, build=upgrade.build)

    def _fall_back(self, why: str) -> Launch:
        _say(problem := f"The upgraded agent {why}")
        return replace(self._installed, problem=problem)

    def _device(self) -> Device:
        return read_device(self._config)

    def _save(self, **changes: object) -> None:
        record = replace(self._record, **changes)
        self.folder.write(record)
        self._record = record


def _say(text: str) -> None:
    print(f"WARNING {one_line(text)}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    main()
