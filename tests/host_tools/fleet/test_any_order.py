"""Whatever happens in whatever order, devices end on what was last asked for, and status is true.

Each seed is one random sequence of steps. Beside the fleet runs a plain model of it: changes are
numbered, and homes and the broker hold the highest number that has reached them.
"""

import itertools
import random
from collections import Counter

import pytest
from msgspec.structs import replace

from host_tools.deployment.rollback_plan import rollback_entries
from host_tools.enrolment.grants import live_grants, sign_list
from host_tools.monitoring.status import device_status
from sdk.bundle.manifest import short
from sdk.protocol.messages import Entry
from sdk.protocol.records import DEPLOY, OWNER, Grant
from tests.simulation.in_memory import (
    DEVICES,
    OPERATORS,
    Home,
    MemoryDevice,
    Network,
    patch_in,
    settle,
)

MODELS, STEPS = ("a", "b", "c"), 12
# In parts, which test processes share.
TEN_THOUSAND = [range(first, first + 2500) for first in range(200, 10_200, 2500)]


class World:
    def __init__(self, seed):
        self.dice, self.story = random.Random(seed), []
        self.network, self.models = Network(), MODELS[: self.dice.randint(1, len(MODELS))]
        self.homes = {name: Home(name) for name in OPERATORS}
        self.devices = {name: MemoryDevice(name) for name in DEVICES}
        for device in self.devices.values():
            device.connect(self.network)
        # The version that each change asked for. None is a removal.
        self.asked = [None]
        # By holder: the last change of each (device, model), and the keys known to be revoked.
        self.knows = {holder: Counter() for holder in (*OPERATORS, "broker")}
        self.backups = {name: (home.backup(), Counter()) for name, home in self.homes.items()}
        self.revoked, self.new_keys = set(), itertools.count()

    def run(self):
        steps = {
            self.deploy: 5,
            self.rollback: 2,
            self.remove: 5,
            self.status: 2,
            self.toggle_a_device: 4,
            self.lose_the_broker: 4,
            self.back_up: 1,
            self.restore: 2,
            self.change_keys: 3,
        }
        # Each sequence has its own mix, so that rare combinations are common in some.
        weights = [weight * self.dice.choice((0.1, 1, 2)) for weight in steps.values()]
        for step in self.dice.choices(list(steps), weights, k=STEPS):
            operator = self.dice.choice(OPERATORS)
            self.story.append(f"{operator}: {step.__name__}")
            step(operator)
        self.check_the_end()

    def close(self):
        for home in (*self.homes.values(), *(home for home, _ in self.backups.values())):
            home.close()

    # Steps.

    def deploy(self, operator):
        model, version = self.dice.choice(self.models), f"{len(self.asked):x}".ljust(64, "f")
        self._command(operator, lambda peers: [(each, Entry(model, 0, version)) for each in peers])

    def rollback(self, operator):
        def back(peers):
            entries = rollback_entries(peers, self._some_model(peers), named=False)
            return [
                (each, entries[name]) for each in peers if (name := each.device.name) in entries
            ]

        self._command(operator, back)

    def remove(self, operator):
        def removals(peers):
            entry = Entry(self._some_model(peers), 0, None)
            return [(each, entry) for each in peers]

        self._command(operator, removals)

    def status(self, operator):
        self._command(operator, lambda peers: [])

    def toggle_a_device(self, _):
        device = self.devices[self.dice.choice(DEVICES)]
        self.story.append(f"  {device.name} goes {'offline' if device.network else 'online'}")
        device.disconnect() if device.network else device.connect(self.network)

    def lose_the_broker(self, _):
        self.network, self.knows["broker"] = Network(), Counter()
        for device in self.devices.values():
            if device.network:
                device.connect(self.network)

    def back_up(self, operator):
        self.backups[operator][0].close()
        self.backups[operator] = (self.homes[operator].backup(), self.knows[operator].copy())

    def restore(self, operator):
        self.homes[operator].close()
        home, knew = self.backups[operator]
        self.homes[operator], self.knows[operator] = home.backup(), knew.copy()

    def change_keys(self, _):
        """Revokes a third party's key, or else adds one."""
        home = self.homes[OWNER]
        with home.command(self.network, read_only=True):
            pass
        grants = list(home.fleet.trust.grants)
        if others := [each for each in live_grants(home.fleet) if each.name not in OPERATORS]:
            grants[grants.index(others[0])] = replace(others[0], revoked=True)
        else:
            grants.append(Grant("ci", DEPLOY, f"{next(self.new_keys):064x}"))
        sign_list(home.fleet, grants)
        self.status(OWNER)
        if others and (online := [each for each in self.devices.values() if each.network]):
            assert all(others[0].key not in each.trust.deploy_keys for each in online)
            self.revoked.add(others[0].key)

    # What must hold.

    def check_status(self, operator, peer):
        device = self.devices[peer.device.name]
        status = device_status(peer, None)
        shown = {each.model: each for each in status.models}
        assert status.online == bool(device.network)
        assert not device.network or self.homes[operator].fleet.trust == device.trust
        for model in MODELS:
            wanted, state = self.knows[operator][device.name, model], None
            if model in shown:
                state = shown[model].state
            if wanted > self._carried_out(device, model):
                assert state == "pending" or (state, self.asked[wanted]) == (None, None)
                assert not device.network
            elif device.network:
                serves = self._serves(device, model)
                assert (state, state and shown[model].version) == (
                    ("active", short(serves)) if serves else (None, None)
                )

    def check_the_end(self):
        """Everyone comes back once. Only a change of which every copy was destroyed may be lost."""
        for device in self.devices.values():
            if not device.network:
                device.connect(self.network)
        for operator in self.dice.sample(OPERATORS, len(OPERATORS)):
            self.status(operator)
        for device, model in itertools.product(self.devices.values(), MODELS):
            last = max(self.knows["broker"][device.name, model], self._carried_out(device, model))
            assert self._serves(device, model) == self.asked[last]
            assert self.revoked.isdisjoint(device.trust.deploy_keys)

    def _command(self, operator, changes):
        before = {each: self._carried_out(*each) for each in self._pairs()}
        knows = self.knows[operator] = self.knows[operator] | self.knows["broker"]
        with self.homes[operator].command(self.network) as session:
            peers = list(session.peers.values())
            for peer in peers:
                self.check_status(operator, peer)
            for peer, entry in changes(self.dice.choice([peers, peers, peers[:1], peers[1:]])):
                number = knows[peer.device.name, entry.model] = len(self.asked)
                self.asked.append(entry.version)
                self.story.append(f"  {number}: {peer.device.name} {entry.model} {entry.version}")
                # The limit marks the entry with its number.
                session.assign(peer, replace(entry, max_latency_ms=number))
            settle(session)
            for peer in peers:
                self.check_status(operator, peer)
        self.knows["broker"] = knows.copy()
        assert all(self._carried_out(*each) >= before[each] for each in self._pairs())

    def _pairs(self):
        return itertools.product(self.devices.values(), MODELS)

    def _some_model(self, peers):
        known = {model for peer in peers for model, it in peer.entries.items() if it.entry.version}
        return self.dice.choice(sorted(known) or self.models)

    @staticmethod
    def _carried_out(device, model):
        return int(device.done[model].max_latency_ms) if model in device.done else 0

    @staticmethod
    def _serves(device, model):
        pointer = device.store.pointer(model)
        return pointer and pointer.active.version


@pytest.mark.parametrize(
    "seeds",
    [range(200), *(pytest.param(each, marks=pytest.mark.full) for each in TEN_THOUSAND)],
    ids=str,
)
def test_devices_end_on_what_was_last_asked_for_and_status_never_lies(seeds, monkeypatch):
    patch_in(monkeypatch)
    for seed in seeds:
        world = World(seed)
        try:
            world.run()
        except Exception as error:
            error.add_note("\n".join([f"Seed {seed}:", *world.story]))
            raise
        finally:
            world.close()
