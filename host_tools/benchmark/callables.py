"""Times the user's own functions and PyTorch modules, in this process, on a model's inputs."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from sdk.accuracy.replay.golden import read_inputs
from sdk.base.progress import Progress
from sdk.base.text import one_line
from sdk.bench import feeds
from sdk.bench.conditions import with_conditions
from sdk.bench.results import BenchSweep, Timing, TimingState
from sdk.bench.stopwatch import check_threads, time_row
from sdk.errors import InputError
from sdk.hardware.cpus import allowed_cpus
from sdk.interface import Array, TensorSpec, describe_sizes

Callables = Mapping[str, Callable[..., object]]


def time_callables(
    callables: Callables,
    specs: Sequence[TensorSpec],
    inputs: Path,
    sweep: BenchSweep,
    progress: Progress,
) -> Iterator[Timing]:
    """Time each callable on the model's inputs in order: tensors for a module, otherwise arrays."""
    if not callables:
        return
    samples = feeds.typical(read_inputs(inputs))
    base = feeds.shapes_of(samples[0], sweep.shapes)
    # A callable may well take batches that the model beside it cannot.
    free = [
        replace(spec, shape=("?", *spec.shape[1:]))
        if spec.shape and spec.shape[0] == feeds.batch_of(specs, base)
        else spec
        for spec in specs
    ]
    for name, function in callables.items():
        progress(f"timing {name}")
        for row in _rows(name, function, sweep):
            try:
                shapes = feeds.with_batch(free, base, row.batch)
                row = replace(row, batch=feeds.batch_of(free, shapes))
                fitted = feeds.fitted(samples, shapes)
                row = replace(row, timed_on=describe_sizes(fitted[0]))
                arguments = [[feed[spec.name].copy() for spec in specs] for feed in fitted]
                with _calls(function, arguments, row.threads) as calls:
                    row = with_conditions(
                        partial(time_row, row, calls, sweep.seconds), sweep.seconds
                    )
            except InputError as error:
                row = replace(row, state=TimingState.SKIPPED, reason=one_line(error))
            except Exception as error:
                reason = one_line(f"{type(error).__name__}: {error}")
                row = replace(row, state=TimingState.FAILED, reason=reason)
            yield row


def _rows(name: str, function: object, sweep: BenchSweep) -> list[Timing]:
    row = Timing(variant=name, runtime="python")
    counts: Sequence[int | None] = [None]
    if _is_module(function):
        row = replace(row, runtime="torch", provider=_device_of(function).type)
        counts = (row.provider == "cpu" and sweep.threads) or [allowed_cpus()]
    batches = sweep.batches or [None]
    return [replace(row, threads=count, batch=batch) for count in counts for batch in batches]


@contextmanager
def _calls(
    function: Any, arguments: list[list[Array]], threads: int | None
) -> Iterator[list[Callable[[], object]]]:
    if threads is None:
        yield [partial(function, *arrays) for arrays in arguments]
        return
    check_threads(threads)
    torch, device = sys.modules["torch"], _device_of(function)

    def call(*tensors: Any) -> None:
        # As for the runtimes, the time includes copying the inputs and waiting for the answer.
        function(*(tensor.to(device) for tensor in tensors))
        if device.type != "cpu":
            getattr(torch, device.type).synchronize()

    # In training mode, timing a module would change its batch norms.
    modes = {module: getattr(module, "training", False) for module in function.modules()}
    threads_before = torch.get_num_threads()
    try:
        torch.set_num_threads(threads)
        _set_modes(dict.fromkeys(modes, False))
        with torch.no_grad():
            yield [partial(call, *map(torch.from_numpy, arrays)) for arrays in arguments]
    finally:
        torch.set_num_threads(threads_before)
        _set_modes(modes)


def _set_modes(modes: Mapping[Any, bool]) -> None:
    for module, training in modes.items():
        if getattr(module, "training", False) != training:
            module.training = training


def _is_module(function: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(function, torch.nn.Module)


def _device_of(module: Any) -> Any:
    return next((each.device for each in module.parameters()), sys.modules["torch"].device("cpu"))
