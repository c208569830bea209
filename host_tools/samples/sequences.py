"""Groups the samples of a stateful model into sequences, whose steps keep their order."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from host_tools.graph.checking.synthetic import synthetic_inputs
from host_tools.samples.arrays import open_arrays
from host_tools.samples.labels import Classes
from host_tools.samples.options import SampleOptions
from host_tools.samples.row import SampleRow, SampleRows, as_ranges, within_limit
from host_tools.samples.sources import ARRAY_SUFFIXES, COLLECTED_NAME, find_rows, samples_in
from sdk.base.zips import ZIP_DAMAGE, open_zip
from sdk.interface import Interface, Tensors
from sdk.limits import MAX_GROWING_STEPS
from sdk.runtimes.state import first_state


class _Step(NamedTuple):
    file: int
    row: int


def find_sequences(
    options: SampleOptions, interface: Interface, metadata: Mapping[str, str], scratch: Path
) -> tuple[SampleRows, Interface]:
    """Return the steps, and the interface with only the inputs that they hold."""
    source, classes = options.get("samples"), Classes()
    files: list[Path] = []
    if isinstance(source, str | os.PathLike) and os.path.isdir(source):  # noqa: PTH112 - never raises
        files, classes = samples_in(Path(source), interface)
    held = _array_names(files[0] if files else source)
    holds_state = any(each.input in held for each in interface.state)
    if not holds_state:
        interface = replace(interface, inputs=interface.plain_inputs)
    are_arrays = files and all(path.suffix.lower() in ARRAY_SUFFIXES for path in files)
    if are_arrays and not (holds_state and _is_one_call(files[0], interface, scratch)):
        rows = _array_files(files, classes, options, interface, scratch)
    elif not (rows := find_rows(options, interface, metadata, scratch)).sequences:
        rows = _in_order(rows, files)
    if holds_state and files and all(COLLECTED_NAME.search(path.stem) for path in files):
        # Each is a step from another moment, which the one before it does not lead to.
        return rows._replace(sequences=as_ranges([1] * rows.length)), interface
    if not any(0 in each.shape for each in interface.state):
        return rows, interface
    # A cache that grows comes with other inputs, such as a mask, that fit only its own length.
    if holds_state:
        return rows._replace(sequences=as_ranges([1] * rows.length)), interface
    return _first_steps(rows, MAX_GROWING_STEPS), interface


def with_any_state(steps: Iterable[Tensors], interface: Interface) -> list[Tensors]:
    """Make each step a whole call, for work that holds at any state. Zeros would hide a part."""
    calls, specs = [], [x for x in interface.inputs if x not in interface.plain_inputs]
    for seed, feeds in enumerate(steps):
        shapes = {name: zeros.shape for name, zeros in first_state(interface, feeds).items()}
        calls.append(synthetic_inputs(specs, 1, seed, shapes)[0] | feeds)
    return calls


def _first_steps(rows: SampleRows, count: int) -> SampleRows:
    """Each step's state is stored, so one that grows takes room by the square of their number."""
    if rows.length <= count:
        return rows
    cut = (range(each.start, min(each.stop, count)) for each in rows.sequences)
    note = f"only the first {count} steps are used, since the state grows with each"
    return rows._replace(
        length=count, notes=(*rows.notes, note), sequences=tuple(filter(None, cut))
    )


def _array_names(source: object) -> Collection[str]:
    if isinstance(source, str | os.PathLike):
        # Reading the samples says what is wrong with any other file.
        with suppress(OSError, ValueError, *ZIP_DAMAGE), open_zip(Path(source)) as archive:
            return [name.removesuffix(".npy") for name in archive.namelist()]
    return source if isinstance(source, Mapping) else ()


def _is_one_call(path: Path, interface: Interface, scratch: Path) -> bool:
    """Whether a file's state has no axis for steps. Its own first axis would pass for one."""
    arrays, fed = open_arrays(path, interface, scratch), interface.state[0]
    return arrays[fed.input].ndim <= len(fed.shape)


def _in_order(rows: SampleRows, files: Sequence[Path]) -> SampleRows:
    """Order one table's rows, or a folder's files of one step each."""
    table = [[_Step(0, row) for row in range(rows.length)]]
    steps, sequences, notes = _chosen(_grouped(files, [1] * len(files)) if files else table)
    order = [step.file + step.row for step in steps]
    return rows._replace(
        length=len(order),
        read=lambda index: rows.read(order[index]),
        notes=(*rows.notes, *notes),
        pictures=rows.pictures and [rows.pictures[index] for index in order],
        sequences=sequences,
    )


def _array_files(
    files: Sequence[Path],
    classes: Classes,
    options: SampleOptions,
    interface: Interface,
    scratch: Path,
) -> SampleRows:
    @lru_cache(maxsize=1)
    def table(number: int) -> SampleRows:
        return find_rows({**options, "samples": files[number]}, interface, {}, scratch)

    steps, sequences, notes = _chosen(_grouped(files, [table(n).length for n in range(len(files))]))

    def read(index: int) -> SampleRow:
        number, place = steps[index]
        row = table(number).read(place)
        is_by_folder = row.label is None and classes.numbers
        return row._replace(label=classes.numbers[number]) if is_by_folder else row

    return SampleRows(len(steps), read, (*classes.notes, *notes), (), classes.guessed, sequences)


def _grouped(files: Sequence[Path], lengths: Sequence[int]) -> list[list[_Step]]:
    """A file of several steps is a sequence. So are the single steps in one folder, by name."""
    sequences: dict[Path, list[_Step]] = defaultdict(list)
    for number in sorted(range(len(files)), key=lambda each: _counting_order(files[each])):
        owner = files[number].parent if lengths[number] == 1 else files[number]
        sequences[owner] += [_Step(number, row) for row in range(lengths[number])]
    return list(sequences.values())


def _counting_order(path: Path) -> list[str | int]:
    """Put frame9 before frame10."""
    return [int(x) if n % 2 else x for n, x in enumerate(re.split(r"([0-9]+)", path.as_posix()))]


def _chosen(
    sequences: Sequence[Sequence[_Step]],
) -> tuple[list[_Step], tuple[range, ...], tuple[str, ...]]:
    """Return the steps within the limit, the places of each sequence among them, and any note."""
    sequences = [steps for steps in sequences if steps]
    kept, total = within_limit([*map(len, sequences)]), sum(map(len, sequences))
    steps = [step for number, count in kept.items() for step in sequences[number][:count]]
    note = (
        f"{len(steps)} of the {total} steps are used, from the start of {len(kept)} of the "
        f"{len(sequences)} sequences"
    )
    return steps, as_ranges(kept.values()), (note,) if len(steps) < total else ()
