"""Makes events of signed entries, which alone say who asked for what."""

from collections.abc import Mapping

from msgspec.structs import replace

from host_tools.fleet.devices import Device
from host_tools.fleet.events.log import Record
from host_tools.fleet.events.schema import EXACT_MS
from host_tools.fleet.events.types import Action
from sdk.base.formats import is_shadow, is_upgrade
from sdk.base.text import one_line
from sdk.bundle.release import Release
from sdk.limits import MAX_ENTRY_META_BYTES
from sdk.protocol.messages import Entry

_LONGEST_VALUE = 128
# The quotes and separators around a key and its value, once the entry is signed.
_PAIR_BYTES = 10
# How long an entry may take from its signer to a busy hub.
_LONGEST_DELAY_MS = 60_000


def request_record(
    device: Device, entry: Entry, key: str, now: int, *, is_new: bool = False
) -> Record:
    """Return the event of an entry that the key named `key` has signed.

    `is_new` says that it has only just been published.
    """
    # A sequence is its signer's clock, unless it was raised above an earlier one.
    time = max(0, min(entry.sequence, now))
    earliest = time if entry.sequence <= now + EXACT_MS else 0
    if is_new and time < now - _LONGEST_DELAY_MS:
        time = now  # That clock is slow, or the broker had lost the entry.
    stopped = entry.wave.stopped if entry.wave else None
    general = replace(entry, source=None, wave=None, undoes=None, promotes=False, installation=None)
    meta = {"agent": entry.agent} if entry.agent else entry.meta
    return Record(
        device.name,
        entry.model,
        stored_sequence(entry.sequence),
        _action(entry),
        entry.version,
        time,
        earliest,
        key=key,
        reason=stopped and one_line(f"The rollout was stopped. {stopped}"),
        entry=replace(general, meta=_within_limit(meta)) if entry.version else None,
        target=device.target,
    )


def stored_sequence(sequence: int) -> int:
    return max(0, min(sequence, 2**63 - 1))


def given_meta(release: Release) -> dict[str, str]:
    """Return the version's --meta, for its entries. An older bundle has it among all metadata."""
    meta: dict[str, str] = {}
    for member in release.members.values():
        metadata, keys = member.manifest.metadata, member.manifest.meta_keys
        meta |= {key: value for key, value in metadata.items() if keys is None or key in keys}
    return _within_limit(meta)


def _within_limit(meta: Mapping[str, str]) -> dict[str, str]:
    kept, room = {}, MAX_ENTRY_META_BYTES
    for key, value in sorted(meta.items(), key=lambda pair: len(pair[0] + pair[1])):
        cut = value if len(value) <= _LONGEST_VALUE else f"{value[: _LONGEST_VALUE - 3]}..."
        if (room := room - len((key + cut).encode()) - _PAIR_BYTES) >= 0:
            kept[key] = cut
    return dict(sorted(kept.items()))


def _action(entry: Entry) -> str:
    if is_upgrade(entry.model):
        return Action.UPGRADE if entry.version else Action.ROLLBACK
    if entry.undoes:
        return Action.ROLLBACK
    if entry.version is None:
        return Action.REMOVE
    if is_shadow(entry.model):
        return Action.SHADOW
    return Action.PROMOTE if entry.promotes else Action.DEPLOY
