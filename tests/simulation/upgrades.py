"""Upgrades of simulated devices. Entry, download and unpacking are real, and the trial is not."""

import time
from functools import partial
from pathlib import Path

from agent.errors import RejectedError
from agent.supervisor import Supervisor
from agent.upgrades import staging
from agent.upgrades.record import Launch, UpgradeFolder
from sdk.protocol.messages import Platform

PASS, FAIL, HANG = "pass", "fail", "hang"
_endings = {}


def end_trials(names, how):
    _endings.update(dict.fromkeys(names, how))


def supervisor(config):
    folder = Path(f"{config.store}-upgrades")
    folder.mkdir(parents=True, exist_ok=True)
    made = Supervisor(config, launch=Launch(folder=str(folder), platform=Platform("first", "2.36")))
    made.parts.upgrader.work = partial(_work, made.parts, config.name)
    return made


def _work(device, name, assignment, probe, fetch, job):
    entry, launch = assignment.entry, device.upgrader.launch
    if entry.version is None:
        return
    folder = UpgradeFolder(Path(launch.folder))
    device.store.create()
    staging.install(folder, entry.version, fetch(entry, job), device.store, job)
    while _endings.get(name) == HANG:
        job.check()
        time.sleep(0.05)
    if _endings.get(name) == FAIL:
        raise RejectedError("The new agent does not work here.")
    device.reporter.show_launch(folder.read_manifest(entry.version).build, launch.platform)
