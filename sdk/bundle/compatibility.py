"""Tells whether an app written for one version of a model keeps working on another."""

from __future__ import annotations

from typing import Container

from msgspec.structs import replace

from sdk.bundle.release import ONLY, Release, find_member
from sdk.interface import Dimension, Interface, Preparation, TensorSpec


def breaking_release_changes(old: Release, new: Release) -> list[str]:
    """Each difference that could break an app which uses any model or side file of `old`."""
    changes = []
    if len(old.members) == 1 and len(new.members) > 1:
        changes.append(f"there are {len(new.members)} models, so a call must name one of them")
    for name, before in old.members.items():
        if (after := find_member(new.members, name)) is not None:
            found = breaking_changes(before.manifest.interface, after.manifest.interface)
            changes += [f"in {name}, {each}" if name else each for each in found]
        elif name:
            changes.append(f"model {name} is gone")
    return changes + [f"file {name} is gone" for name in old.files if name not in new.files]


def loses_only_unused(old: Release, new: Release, used: Container[str]) -> bool:
    """Whether an app that has asked for just the `used` parts of `old` works on `new`."""
    members = {name: it for name, it in old.members.items() if name in used or name in new.members}
    if len(old.members) == 1 and not members:  # A plain call reaches it under any name.
        members = {ONLY: old.member()}
    files = {name: it for name, it in old.files.items() if name in used}
    return not breaking_release_changes(replace(old, members=members, files=files), new)


def breaking_changes(old: Interface, new: Interface) -> list[str]:
    """Each difference that could break an app or change the meaning of its answers."""
    changes = []
    old_inputs, new_inputs = ({spec.name: spec for spec in side.inputs} for side in (old, new))
    new_outputs = {spec.name: spec for spec in new.outputs}
    changes += [f"input {spec} is new" for spec in new.inputs if spec.name not in old_inputs]

    pinned = {each.name: each for each in new.pinned}
    for pin in old.pinned:
        if (other := pinned.get(pin.name)) != pin and pin.name not in new_inputs:
            changes.append(f"pinned input {pin} {f'became {other}' if other else 'is gone'}")

    # A dimension that became free still has its old size in the app's calls.
    sizes: dict[Dimension, Dimension] = {}
    for before in old.inputs:
        after = new_inputs.get(before.name)
        if after is None:
            # An app may send another value than the pinned one.
            fate = f"is pinned as {pinned[before.name]}" if before.name in pinned else "is gone"
            changes.append(f"input {before} {fate}")
        elif not _covers(after, before, {}):
            changes.append(f"input {before} became {after}")
        else:
            pairs = zip(after.shape or (), before.shape or ())
            sizes.update((now, was) for now, was in pairs if isinstance(now, str) and now != "?")

    for before in old.outputs:
        after = new_outputs.get(before.name)
        if after is None:
            changes.append(f"output {before} is gone")
        elif not _covers(before, after, sizes):
            changes.append(f"output {before} became {after}")
    if len(old.outputs) == 1 and len(new.outputs) > 1:
        changes.append(f"there are {len(new.outputs)} outputs, so a dict comes instead of an array")

    links = set(map(str, new.state))
    changes += [f"state {each} is gone" for each in old.state if str(each) not in links]
    if old.preparation is not None and not _prepare_alike(old.preparation, new.preparation):
        changes.append(f"preparation '{old.preparation}' became '{new.preparation or 'none'}'")
    if old.class_names and old.class_names != new.class_names:
        changes.append(_class_change(old.class_names, new.class_names))
    return changes or _layout_changes(old, new)


def _layout_changes(old: Interface, new: Interface) -> list[str]:
    """`detect` and `classify` follow any layout, so only losing one breaks an app."""
    if not (new.head or new.scores or new.unknown_layout):
        return []  # None is recorded, so the first call finds it.
    if (old.head and not new.head) or (old.scores and not new.scores):
        method = "detect" if old.head else "classify"
        return [f"`{method}` cannot read the new version, unless you state its --layout"]
    was, now = (side.scores and side.scores.activation for side in (old, new))
    if (was, now) == ("sigmoid", "softmax"):
        return ["`classify` would apply a softmax, unless you add --layout multi-label again"]
    return []


def _prepare_alike(old: Preparation, new: Preparation | None) -> bool:
    """How the pixels are filtered changes nothing that an app relies on."""
    return new is not None and replace(old, antialias=new.antialias) == new


def _covers(wide: TensorSpec, narrow: TensorSpec, sizes: dict[Dimension, Dimension]) -> bool:
    """Whether every tensor that fits `narrow` fits `wide`."""
    if wide.dtype != narrow.dtype:
        return False
    if wide.shape is None:
        return True
    if narrow.shape is None or len(wide.shape) != len(narrow.shape):
        return False
    return all(isinstance(w, str) or w == sizes.get(n, n) for w, n in zip(wide.shape, narrow.shape))


def _class_change(old: tuple[str, ...], new: tuple[str, ...]) -> str:
    for index, (before, after) in enumerate(zip(old, new)):
        if before != after:
            return f"class {index} {before!r} became {after!r}"
    return f"{len(old)} class names became {len(new)}"
