"""The variants that the audit has demoted, and what that makes of a race.

They are kept apart from the pointers, so that they outlast a new race and a removal of the model.
"""

from __future__ import annotations

import logging
from typing import Sequence, Tuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from sdk.base.files import write_atomically
from sdk.base.formats import decode_versioned
from sdk.bundle.guard import Fallback
from sdk.errors import BundleError
from sdk.limits import MAX_DEMOTIONS
from sdk.runtimes.backends import ACCELERATORS
from sdk.store.race_results import Candidate, RaceVerdict
from sdk.store.reader import InstalledVersion, Store, read_stored

log = logging.getLogger("edgeship")
_FORMAT = 1
_COPIES = ("demotions.json", "demotions.spare")


class Demotion(Struct, frozen=True):
    # The member's version.
    version: str
    variant: str
    reason: str
    # What the audit compared it with. It serves if the race has no other candidate.
    reference: Fallback


class Demotions(Struct, frozen=True, kw_only=True):
    format: int = _FORMAT
    # The oldest comes first.
    demotions: Tuple[Demotion, ...] = ()


def read_demotions(store: Store) -> tuple[Demotion, ...]:
    for name in _COPIES:
        path = store.agent / name
        try:
            data = read_stored(path)
            return decode_versioned(data, Demotions, _FORMAT, str(path), BundleError).demotions
        except FileNotFoundError:
            continue
        except BundleError as error:
            log.warning("%s", error)
    return ()


def add_demotion(store: Store, demotion: Demotion) -> None:
    kept = tuple(dict.fromkeys((*read_demotions(store), demotion)))[-MAX_DEMOTIONS:]
    for name in _COPIES:
        write_atomically(store.agent / name, msgspec.json.encode(Demotions(demotions=kept)))


def with_demotions(
    store: Store, demotions: Sequence[Demotion], member: InstalledVersion
) -> InstalledVersion:
    """Return the member with its demoted variants out of the running, wherever they can be."""
    for demotion in demotions:
        if demotion.version == member.version:
            member = _without(store, demotion, member)
    return member


def _without(store: Store, demotion: Demotion, member: InstalledVersion) -> InstalledVersion:
    race = member.race
    leaving = [each for each in race.passing if each.variant == demotion.variant]
    if not leaving:
        return member
    staying = [each for each in race.passing if each not in leaving]
    staying = staying or _stand_in(store, demotion, leaving[0])
    # With --require, the operator has ruled the other providers out.
    if not any(member.require in (None, each.provider) for each in staying):
        return member
    winner = replace(staying[0], verdict=RaceVerdict.SELECTED, reason=None)
    demoted = [replace(it, verdict=RaceVerdict.DEMOTED, reason=demotion.reason) for it in leaving]
    others = [each for each in race.candidates if each not in race.passing]
    unused = race.accelerator_unused
    if race.passing[0].provider in ACCELERATORS and winner.provider not in ACCELERATORS:
        unused = f"{race.passing[0].provider}: the audit demoted {demotion.variant}"
    ranked = (winner, *staying[1:], *demoted, *others)
    # The stand-in may have been listed as one that did not race.
    ranked = tuple(it for it in ranked if it.key != winner.key or it.verdict != RaceVerdict.SKIPPED)
    return replace(member, race=replace(race, candidates=ranked, accelerator_unused=unused))


def _stand_in(store: Store, demotion: Demotion, demoted: Candidate) -> list[Candidate]:
    """Return the reference as a candidate or, if its file has gone, the variant's fallback."""
    try:
        files = store.manifest(demotion.version).variant(demotion.reference.variant).blobs
        chosen = demotion.reference if all(map(store.blobs.holds, files)) else demoted.fallback
    except BundleError:
        chosen = demoted.fallback
    return [] if chosen is None else [Candidate.standing_in(chosen, demoted)]
