"""Turns a fleet file's tables into deployments: checks their options, and finds their devices."""

import inspect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial

from host_tools.artifacts.version_store import VersionStore
from host_tools.builder.options import BuildOptions
from host_tools.deployment import steps
from host_tools.deployment.bundles import store_bundle
from host_tools.deployment.options import check_options, target_of_bundle
from host_tools.deployment.rollout.pacing import Pacing
from host_tools.fleet.devices import Device, all_devices, find_device
from host_tools.fleet.home import Fleet
from host_tools.fleet.local_device import local_device
from host_tools.fleet.sync import refresh
from host_tools.planning.fleet_file import Table
from sdk.base.paths import LOCAL_DEVICE
from sdk.base.progress import Progress
from sdk.base.text import suggest
from sdk.bundle.manifest import short
from sdk.errors import InputError
from sdk.hardware.targets import find_target
from sdk.store.policy import RunPolicy

_CHECKED = inspect.getfullargspec(check_options).kwonlyargs


@dataclass(frozen=True)
class Wanted:
    """What one table asks for."""

    table: Table
    plan: steps.Plan
    name: str
    version: str
    # The devices that have its tags, and are not of its bundle's target.
    other_targets: Sequence[Device]

    @property
    def entry_name(self) -> str:
        return self.plan.entry_name(self.name)


@dataclass(frozen=True)
class _Checked:
    pacing: Pacing
    policy: RunPolicy
    target: str
    options: Mapping[str, BuildOptions]


class Roster:
    """The fleet's devices, read once, so that no table has to look through them all."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.devices = {each.name: each for each in all_devices(fleet) if not each.is_local}
        self._of_target: dict[str, list[Device]] = defaultdict(list)
        self._tagged: dict[tuple[str, str], list[Device]] = defaultdict(list)
        for device in self.devices.values():
            self._of_target[device.target].append(device)
            for tag in device.tags.items():
                self._tagged[tag].append(device)

    def named(self, name: str) -> Device:
        if name == LOCAL_DEVICE:
            return local_device(self._fleet)
        return self.devices.get(name) or find_device(self._fleet, name)

    def matching(self, target: str, tags: Mapping[str, str]) -> list[Device]:
        """Return the devices with the `tags`, of any target, or else all of `target`."""
        if not tags:
            return self._of_target.get(target, [])
        fewest = min((self._tagged.get(tag, []) for tag in tags.items()), key=len)
        return [each for each in fewest if tags.items() <= each.tags.items()]

    def why_none(self, target: str, tags: Mapping[str, str]) -> str:
        asked = [f"{key}={value}" for key, value in tags.items()]
        used = [f"{key}={value}" for key, value in self._tagged]
        text = f"No {target} device{' with ' * bool(tags)}{', '.join(asked)} is enrolled."
        if unknown := [each for each in asked if each not in used and used]:
            text += f" {suggest(unknown[0], used)}"
        if not (self.devices or self._fleet.is_owner):
            return f"{text} If the broker has lost its state, any command of the owner restores it."
        return f"{text} See `edge device list`, and correct the table or comment it out."


def read_tables(
    fleet: Fleet, tables: Sequence[Table], progress: Progress
) -> tuple[list[Wanted], Roster]:
    """Check every table, and put its bundle into the version store. Shadows come last."""
    checked = []
    for table in tables:
        with table.naming():
            checked.append(_check(table))
    refresh(fleet)
    roster, wanted = Roster(fleet), []
    store, release = cache(partial(store_bundle, fleet)), cache(VersionStore(fleet).release)
    for table, found in zip(tables, checked, strict=True):
        settings = table.settings
        with table.naming():
            chosen, others = _choose(roster, table, found.target)
            version = store(table.bundle, allow_unguarded=settings["allow_unguarded"])
            plan = steps.Plan(
                fleet=fleet,
                named=settings["devices"],
                chosen=chosen,
                target=found.target,
                tags=dict(settings["tags"] or {}),
                name=table.options.get("name"),
                options=found.options,
                max_change=settings["max_change"],
                shadow=settings["shadow"],
                policy=found.policy,
                pacing=found.pacing,
                needed=found.pacing.needed(len(chosen)),
                confirm=True,
                progress=progress,
            )
        wanted.append(Wanted(table, plan, plan.name or release(version).name, version, others))
    _refuse_conflicts(wanted)
    return sorted(wanted, key=lambda each: each.plan.shadow), roster


def _check(table: Table) -> _Checked:
    settings = table.settings
    policy = RunPolicy(**{name: settings[name] for name in RunPolicy.__struct_fields__})
    pacing = check_options(policy, **{name: settings[name] for name in _CHECKED})
    target = target_of_bundle(table.bundle, None, table.options, ())
    if (stated := settings["target"]) not in (None, target):
        find_target(stated)
        raise InputError(
            f"The bundle was built for {target}, not {stated}. Build one for {stated}."
        )
    source = steps.read(table.bundle, table.options, (), target)
    return _Checked(pacing, policy, target, steps.member_options(source, table.options))


def _choose(roster: Roster, table: Table, target: str) -> tuple[list[Device], list[Device]]:
    """Return the table's devices, and those that only their target keeps out of it."""
    names, tags = table.settings["devices"], table.settings["tags"] or {}
    if names or (target == LOCAL_DEVICE and not tags):
        chosen = [roster.named(name) for name in dict.fromkeys(names or [LOCAL_DEVICE])]
        for device in chosen:
            if device.target != target and not device.is_local:
                raise InputError(
                    f"The bundle was built for {target}, and '{device.name}' has the target "
                    f"{device.target}. Give that device a table with a bundle of its own."
                )
        return chosen, []
    matching = roster.matching(target, tags)
    if not (chosen := [each for each in matching if each.target == target]):
        raise InputError(roster.why_none(target, tags))
    is_meant = table.settings["target"] is not None
    return chosen, [] if is_meant else [each for each in matching if each.target != target]


def _refuse_conflicts(wanted: Sequence[Wanted]) -> None:
    """Refuse two tables that disagree on one model of one device."""
    firsts: dict[tuple[str, str], Wanted] = {}
    spellings: dict[tuple[str, str], Wanted] = {}
    for each in wanted:
        for device in each.plan.chosen:
            first = firsts.setdefault((device.name, each.entry_name), each)
            spelled = spellings.setdefault((device.name, each.name.lower()), each)
            if spelled.name != each.name:
                first = spelled
                what = f"the models '{first.name}' and '{each.name}', which differ only in case"
            elif first.version != each.version:
                versions = f"{short(first.version)} and {short(each.version)}"
                what = f"two versions of '{each.name}', {versions}"
            elif first.plan.policy != each.plan.policy:
                what = f"'{each.name}' with different options"
            else:
                continue
            raise InputError(
                f"{each.table.path}: {first.table} and {each.table} give '{device.name}' {what}. "
                "Choose their devices so that only one of them has it."
            )
