"""A host, a broker and a device with its app, which do one work after another under faults.

It runs in namespaces of its own, so that it can cut the link and mount the device's disk.
"""

import json
import os
import random
import subprocess
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import host_tools
from agent.state.ledger_file import read_ledger
from sdk.base.formats import shadow_of
from sdk.bundle.manifest import short
from sdk.errors import LinkError
from sdk.protocol.broker import Broker
from sdk.store.damage import find_damage
from tests.processes import eventually
from tests.system.bad_link import HOST, Wire
from tests.system.faults.app import MEMBERS
from tests.system.faults.injection import DISK_BYTES, KEEPALIVE_SECONDS, Faults, stopped, unflushed
from tests.system.faults.witness import Witness
from tests.system.faults.work import Operator
from tests.system.rig import Rig

# Pauses after a failure are shortened, and nothing else.
_WAITS = {
    "agent.state.ledger._LONGEST_RETRY_SECONDS": 0.5,
    "agent.state.ledger_file._RETRY_SECONDS": 0.5,
    "sdk.mqtt.connection._FIRST_TOPIC_SECONDS": 1,
    "sdk.mqtt.link._LONGEST_RETRY_SECONDS": 0.6,
}
_MOST_FAULTS_IN_ONE_WORK = 10
# Active, previous and shadow, one that an app or a comparison has just left, and a held snapshot.
_MOST_VERSIONS_OF_A_MODEL = 5


class Site:
    def __init__(self, folder, rig, wire, seed):
        self.folder, self.wire, self.mosquitto = folder, wire, rig.mosquitto
        self.disk = folder / "disk"
        self.disk.mkdir()
        mount = ["mount", "-t", "tmpfs", "-o", f"size={DISK_BYTES}", "disk", self.disk]
        subprocess.run(mount, check=True)
        broker = Broker(f"mqtt://{HOST}", allow_plaintext=True, keepalive=KEEPALIVE_SECONDS)
        self.agent = rig.enrol(waits=_WAITS, broker=broker, store=str(self.disk / "store"))
        self.agent.command = [*wire.device, *self.agent.command]
        self.app = Witness(folder, self.agent.store)
        self._dice = random.Random(f"moments {seed}")
        self._operator = Operator(rig, random.Random(f"work {seed}"))
        self._faults = Faults(self, random.Random(f"faults {seed}"))
        self._host = ThreadPoolExecutor(1)
        self._struck = {"kinds": Counter(), "works": Counter(), "stages": Counter()}

    def run(self, faults):
        self.agent.start().wait_until_connected()
        for model in MEMBERS:
            self._carry_out(self._operator.order("deployment", model), 0)
        self.app.start()
        while left := faults - self._struck["kinds"].total():
            work = self._operator.choose(self._struck["works"])
            self._carry_out(work, min(left, _MOST_FAULTS_IN_ONE_WORK))
            self._check_convergence()
        return {**self._struck, "app": self.app.counts}

    def _carry_out(self, work, faults):
        _say(f"{work.kind} of {work.model}: {work.after}")
        if work.after.active != work.before.active:
            self.app.allow(work.model, work.after.active)
        entries = self._entries()
        command = self._host.submit(_until_connected, work.command)
        for number in range(faults):
            writes, seconds = self._moment(work, is_first=not number)
            if work.fetches and self._faults.awaits_children:
                eventually(lambda: command.done() or not self._faults.awaits_children)
                writes, seconds = 0, seconds / 2
            with stopped(self.agent, writes, seconds, command.done):
                self.app.load_afresh()  # The store must be whole between any two writes.
                if command.done() or not (stage := self._stage(work, entries)):
                    break
                kind = self._faults.strike()
            _say(f"  {kind}, {stage}")
            for tally, key in zip(self._struck.values(), (kind, work.kind, stage), strict=True):
                tally[key] += 1
        [outcome] = command.result().devices
        assert outcome.state == work.outcome, outcome
        if work.outcome == "rejected":
            assert [each.verdict for each in _race(outcome)] == ["inaccurate"], outcome
        self._faults.wait_until_over()

    def _moment(self, work, *, is_first):
        """How many writes, and then seconds, to let pass before the next fault."""
        dice = self._dice
        if is_first and dice.random() < 0.25:  # While the host connects and publishes.
            return 0, dice.uniform(0, 0.2)
        if not work.fetches:
            return dice.randint(1, 4), 0
        # Downloads and races write little, so time has to choose the moments in them.
        return dice.randint(1, 8), dice.choice((0, dice.uniform(0, 0.5)))

    def _entries(self):
        return {each.signed for each in read_ledger(self.agent.store).assignments.values()}

    def _stage(self, work, earlier_entries):
        """How far the device is with the work, by its disk, or None if it has finished."""
        if self._entries() <= earlier_entries:
            return "on the entry's way"
        if not (pending := read_ledger(self.agent.store).pending()):
            return None
        pointer = self.agent.store.pointer(pending[0].entry.model)
        has_switched = pointer and pointer.active.version == pending[0].entry.version
        return "after the switch" if has_switched else "before the switch"

    def _check_convergence(self):
        store, wanted = self.agent.store, self._operator.wanted
        self.app.wait_for({model: each.active for model, each in wanted.items()})
        eventually(lambda: not read_ledger(store).pending())
        device = eventually(lambda: next((d for d in host_tools.status().devices if d.online), 0))
        assert not device.duplicate_identity
        assert {each.model for each in device.models} == set(wanted)
        for shown in device.models:
            *versions, state = wanted[shown.model]
            names = [each and each.name for each in versions]
            shadow = shown.shadow and shown.shadow.version
            assert [shown.version, shown.previous_version, shadow] == names, shown
            assert (shown.state, shown.problem) == (state, None), shown
            assert not shown.shadow or shown.shadow.state == "shadow", shown
            assert _stored(store, shown.model) == names
        _check_store(store)


def _until_connected(command):
    """A command that finds no broker says so, and the operator gives it again."""

    def attempt():
        try:
            return command()
        except LinkError as error:
            _say(f"  the command is repeated: {error}")
            return None

    return eventually(attempt)


def _stored(store, model):
    pointer, shadow = store.pointer(model), store.pointer(shadow_of(model))
    installed = (pointer.active, pointer.previous, shadow and shadow.active)
    return [each and short(each.version) for each in installed]


def _check_store(store):
    """Nothing is damaged, and nothing that a fault left behind stays."""
    assert not any(find_damage(store, name) for name in store.pointer_names())
    eventually(lambda: not unflushed(store) and not any(store.partial.iterdir()), timeout=20)
    releases = [store.release(path.stem) for path in store.versions.iterdir()]
    stored = Counter(each.name for each in releases)
    assert max(stored.values()) <= _MOST_VERSIONS_OF_A_MODEL, stored
    needed = {blob.sha256 for each in releases for blob in each.blobs}
    for folder in (store.blobs.folder, store.files, store.cache):
        assert {path.name for path in folder.iterdir()} <= needed, folder


def _race(outcome):
    return outcome.members[0].candidates if outcome.members else outcome.candidates


def _say(text):
    print(time.strftime("%X"), text, flush=True)


def _fail_at_once(*exception):
    traceback.print_exception(*exception)
    os._exit(1)  # A plain exit would wait for the command that is under way.


def main():
    sys.excepthook = _fail_at_once
    folder, seed, faults = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
    saving = ("persistence true", f"persistence_location {folder}", "autosave_interval 2")
    with Wire(round_trip=0.02, loss=0) as wire:
        wire.move_to_host()
        with Rig(folder, f"listener 1883 {HOST}", *saving) as rig:
            counts = Site(folder, rig, wire, seed).run(faults)
    (folder / "counts.json").write_text(json.dumps(counts))
