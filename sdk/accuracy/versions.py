"""Pairs up the outputs of two versions of a model, so that their agreement can be measured."""

from __future__ import annotations

from typing import Iterable, Sequence

from msgspec.structs import replace

from sdk.accuracy.agreement import Agreement, measure_agreement
from sdk.bundle.manifest import Manifest
from sdk.bundle.reading import Reading, Rule
from sdk.interface import Preparation, Tensors, TensorSpec


class VersionPair:
    """What can be compared between two versions. If nothing can, `readings` is empty."""

    def __init__(self, old: Manifest, new: Manifest) -> None:
        self._old, self._new = old, new
        ours, theirs = old.interface.plain_outputs, new.interface.plain_outputs
        # An app gets a lone output without its name.
        self._names = {theirs[0].name: ours[0].name} if len(ours) == len(theirs) == 1 else {}
        self._others = tuple(map(self._renamed, new.readings))
        self._classes = renumbering(old.interface.class_names, new.interface.class_names)
        # Where the result of a final selection cannot be read, the scores before it can.
        self.readings = self._shared(ours, theirs) or self._shared(
            old.golden.judged, new.golden.judged
        )

    @property
    def has_one_form(self) -> bool:
        """Whether code that reads one version's judged tensors reads the other's as well."""
        is_alike = self._old.golden.judged == self._new.golden.judged
        return is_alike and not self._classes and self._box_scale() == (1, 1)

    def measure(self, old: Iterable[Tensors], new: Iterable[Tensors]) -> list[Agreement]:
        """Measure the versions' answers to the same inputs, the most changed output first."""
        return measure_agreement(
            self.readings,
            old,
            map(self.with_old_names, new),
            others=self._others,
            classes=self._classes,
            box_scale=self._box_scale() or (1, 1),
        )

    def with_old_names(self, answer: Tensors) -> Tensors:
        return {self._names.get(name, name): values for name, values in answer.items()}

    def _renamed(self, reading: Reading) -> Reading:
        name, head = self._names.get(reading.output, reading.output), reading.head
        head = head and replace(head, boxes=replace(head.boxes, output=name))
        return replace(reading, output=name, head=head)

    def _shared(
        self, ours: Sequence[TensorSpec], theirs: Sequence[TensorSpec]
    ) -> tuple[Reading, ...]:
        own, others = ({x.output: x for x in side} for side in (self._old.readings, self._others))
        specs = {self._names.get(spec.name, spec.name): spec for spec in theirs}
        found = []
        for spec in (each for each in ours if each.name in specs):
            other, is_alike = others.get(spec.name), _changed_axes(spec, specs[spec.name]) == []
            # A version that is broken, or was built without samples, may not show its decisions.
            known = filter(None, (own.get(spec.name), other if is_alike else None))
            reading = max(known, key=_detail, default=None)
            if reading is not None and self._can_compare(reading, other, spec, specs[spec.name]):
                found.append(reading)
                # Quantities in another unit keep their winner, so guessed logits face both tests.
                are_guesses = all(each and each.spread for each in (own.get(spec.name), other))
                if reading.rule != Rule.VALUES and is_alike and are_guesses:
                    found.append(replace(reading, rule=Rule.VALUES))
        if not any(each.head for each in (*own.values(), *others.values())):
            return tuple(found)
        taken = {name for each in found if each.head for name in each.head.outputs}
        beside = (each for each in found if each.rule != Rule.VALUES and each.output not in taken)
        return (*(each for each in found if each.head), *beside)

    def _can_compare(
        self, reading: Reading, other: Reading | None, ours: TensorSpec, theirs: TensorSpec
    ) -> bool:
        changed = _changed_axes(ours, theirs)
        if reading.head:
            is_read = changed == [] or bool(other and other.head)
            return is_read and self._box_scale() is not None
        rank = len(ours.shape or ())
        has_places = reading.positions or (reading.rule == Rule.VALUES and rank > 2)
        if changed is None or (has_places and self._box_scale() != (1, 1)):
            return False
        if reading.rule in (Rule.VALUES, Rule.DECIDED):
            return not changed
        # Classes may have been added or taken away.
        return not reading.positions or all(axis == reading.axis for axis in changed)

    def _box_scale(self) -> tuple[float, float] | None:
        """Return the factors from new input pixels to old, unless the frame is placed otherwise."""
        old, new = self._old.interface.preparation, self._new.interface.preparation
        if old is None or new is None or _geometry(old) == _geometry(new):
            return 1, 1
        across, down = old.width / new.width, old.height / new.height
        is_placed_alike = (old.fit, old.crop_share) == (new.fit, new.crop_share)
        if old.free or new.free or not is_placed_alike:
            return None
        return (across, down) if old.fit == "stretch" or across == down else None


def renumbering(old: Sequence[str], new: Sequence[str]) -> tuple[int, ...]:
    """For each of the `new` classes, its number among the `old`. Empty if none has moved.

    A class whose name alone changed keeps its number, and an added one gets a number of its own.
    """
    if not old or len(set(old)) < len(old) or len(set(new)) < len(new):
        return ()
    places, kept, numbers = {name: at for at, name in enumerate(old)}, set(new), []
    unused = len(old)
    for at, name in enumerate(new):
        if name in places or (at < len(old) and old[at] not in kept):
            numbers.append(places.get(name, at))
        else:
            numbers.append(unused)
            unused += 1
    return () if numbers == list(range(len(new))) else tuple(numbers)


def _detail(reading: Reading) -> tuple[bool, bool, bool]:
    return reading.head is not None, reading.rule != Rule.VALUES, bool(reading.spread)


def _geometry(preparation: Preparation) -> tuple[object, ...]:
    size = (preparation.height, preparation.width, preparation.free)
    return (*size, preparation.fit, preparation.crop_share)


def _changed_axes(ours: TensorSpec, theirs: TensorSpec) -> list[int] | None:
    """Return the axes whose fixed sizes differ, or None if the kind or the rank does."""
    if ("float" in ours.dtype) != ("float" in theirs.dtype):
        return None
    if ours.shape is None or theirs.shape is None:
        return []
    if len(ours.shape) != len(theirs.shape):
        return None
    sizes = enumerate(zip(ours.shape, theirs.shape))
    return [axis for axis, (a, b) in sizes if a != b and isinstance(a, int) and isinstance(b, int)]
