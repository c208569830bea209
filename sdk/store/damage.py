"""Finds a deployed model's damaged files, and tells what its apps get meanwhile."""

from __future__ import annotations

from contextlib import suppress
from typing import Callable

from sdk.base.formats import is_shadow, is_too_new
from sdk.base.states import EntryState
from sdk.bundle.manifest import short
from sdk.errors import BundleError
from sdk.store.race_results import Candidate
from sdk.store.reader import InstalledVersion, Store

LOST_POINTER = "Its pointer in the store is damaged or missing."


def find_damage(store: Store, name: str, check: Callable[[], None] = lambda: None) -> str | None:
    """Hash every file that may answer a call, and describe any damage. `check` may interrupt."""
    try:
        pointer = store.pointer(name)
    except BundleError as error:
        return str(error) if is_too_new(error) else LOST_POINTER
    if pointer is None:
        return LOST_POINTER
    active, previous = pointer.active, pointer.previous
    try:
        what, can_load = _inspect(store, active, check)
    except BundleError as error:
        what, can_load = str(error), False
    if what is None or can_load or is_shadow(name):
        return what
    with suppress(BundleError):
        if previous and pointer.previous_fits and _inspect(store, previous, check)[1]:
            return (
                f"{what} Apps that start now get the previous version, {short(previous.version)}."
            )
    return f"{what} Apps cannot load the model."


def shown_state(state: str, problem: str | None) -> str:
    """Return the state to show. Agents of every release write " is damaged" in `problem`."""
    return (
        EntryState.DAMAGED
        if state in EntryState.INSTALLED and " is damaged" in (problem or "")
        else state
    )


def _inspect(
    store: Store, installed: InstalledVersion, check: Callable[[], None]
) -> tuple[str | None, bool]:
    """Return the worst damage of a version, if it has any, and whether apps can still load it."""
    version, found = short(installed.version), None
    for name, blob in store.release(installed.version).files.items():
        check()
        if not blob.is_at(store.file_path(name, blob)):
            return f"The side file {name} in {version} is damaged.", False
    for name, member in installed.each_member().items():
        damaged, intact = _split_by_damage(store, member, check)
        if not damaged:
            continue
        variant = f"{name}'s {damaged[0]}" if name else damaged[0]
        what = f"The stored file of {variant} in {version} is damaged."
        if not intact:
            return what, False
        is_winner = intact[0] == member.race.selected
        found = found or (
            what if is_winner else f"{what} Apps that start now get {intact[0].variant}."
        )
    return found, True


def _split_by_damage(
    store: Store, installed: InstalledVersion, check: Callable[[], None]
) -> tuple[list[str], list[Candidate]]:
    """The variants that are damaged, and the candidates that need none of them."""
    manifest, damaged = store.manifest(installed.version), []
    for name in dict.fromkeys(each.variant for each in installed.race.usable):
        check()
        if not all(map(store.blobs.is_intact, manifest.variant(name).blobs)):
            damaged.append(name)
    intact = [
        each
        for each in installed.race.usable
        if each.variant not in damaged and not (each.fallback and each.fallback.variant in damaged)
    ]
    return damaged, intact
