"""Works out which members of two stored versions to compare, and how each would run."""

from __future__ import annotations

from typing import Iterator, NamedTuple, Sequence

from agent.live.audit.plan import list_references
from sdk.bundle.release import find_member
from sdk.findings import UNCHANGED
from sdk.hardware.capability import Capability
from sdk.ipc.messages import Subject
from sdk.store.race_results import Candidate
from sdk.store.reader import InstalledVersion, Store


class Side(NamedTuple):
    # A member's version.
    version: str
    # How the evaluator runs it, or None if it has nothing for the CPU.
    candidate: Candidate | None = None


class Pair(NamedTuple):
    """A member that apps call, and its counterpart in another version."""

    subject: Subject
    # Whether the other version is the shadow. If not, it is the one that a canary ran before.
    is_shadow: bool
    # The other version as a whole.
    release: str
    called: Side
    other: Side
    obstacle: str | None = None


def list_pairs(
    store: Store,
    model: str,
    active: InstalledVersion,
    other: InstalledVersion,
    capabilities: Sequence[Capability],
    *,
    is_shadow: bool,
) -> Iterator[Pair]:
    ours, theirs = active.each_member(), other.each_member()
    for name, member in ours.items():
        rival = find_member(theirs, name)
        if len(ours) == len(theirs) == 1:
            (rival,) = theirs.values()
        called, replayed = (_side(store, it, capabilities) for it in (member, rival or member))
        manifests = [store.manifest(each.version) for each in (called, replayed)]
        obstacle = None
        if rival is None:
            obstacle = "only one of them has this model"
        elif rival.version == member.version:
            obstacle = UNCHANGED
        elif any(each.draws_noise for each in manifests):
            obstacle = "the model draws random numbers, so no two of its answers agree"
        elif not any(each.readings for each in manifests):
            obstacle = "an earlier edgeship built both bundles"
        elif replayed.candidate is None:
            who = "it" if is_shadow else "the previous version"
            obstacle = f"{who} has no variant for the CPU, and the accelerator is left to the apps"
        subject = Subject(model, member.version, name)
        yield Pair(subject, is_shadow, other.version, called, replayed, obstacle)


def _side(store: Store, member: InstalledVersion, capabilities: Sequence[Capability]) -> Side:
    """Keep off accelerators: a GPU has no low priority, and an Edge TPU takes one process."""
    race = member.race
    raced = next((each for each in race.usable if each.provider == "cpu"), None)
    # There are no capabilities until the agent has tried its runtimes.
    if raced is not None or race.selected is None or not capabilities:
        return Side(member.version, raced)
    manifest = store.manifest(member.version)
    for each in list_references(manifest, race, capabilities):
        if all(map(store.blobs.holds, manifest.variant(each.variant).blobs)):
            return Side(member.version, Candidate.standing_in(each, race.selected))
    return Side(member.version)
