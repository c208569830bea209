"""Times two models in turns, so that other load falls on both alike. Runs in the worker."""

from contextlib import closing
from dataclasses import dataclass
from functools import partial
from statistics import median

from msgspec.structs import replace

from sdk.bench.stopwatch import time_warm_calls
from sdk.interface import Tensors, describe_sizes
from sdk.runtimes.backends import open_runner
from sdk.runtimes.runner import Runner, RunnerConfig

_ROUNDS = 9
_TURN_SECONDS = 0.04
# Otherwise one session's idle threads spin through the other's turn.
_QUIET_BETWEEN_CALLS = {"session.force_spinning_stop": "1"}


@dataclass(frozen=True)
class Speed:
    """The median time of one call, on this computer's processor."""

    original_ms: float
    result_ms: float
    # The median of the ratios in each round of timing. 2.0 means twice as fast.
    speedup: float
    threads: int
    # The size of the inputs.
    timed_on: str = ""


def measure_speed(original: RunnerConfig, result: RunnerConfig, feeds: Tensors) -> Speed:
    configs = [replace(config, settings=_QUIET_BETWEEN_CALLS) for config in (original, result)]
    with closing(open_runner(configs[0])) as old, closing(open_runner(configs[1])) as new:
        _warm_up, *rounds = [(_turn(old, feeds), _turn(new, feeds)) for _ in range(1 + _ROUNDS)]
    before, after = (_rounded(1000 * median(times)) for times in zip(*rounds, strict=True))
    speedup = _rounded(median(a / b for a, b in rounds))
    return Speed(before, after, speedup, result.threads, describe_sizes(feeds))


def _rounded(number: float) -> float:
    return float(f"{number:.3g}")


def _turn(runner: Runner, feeds: Tensors) -> float:
    return median(time_warm_calls(partial(runner.run, feeds), _TURN_SECONDS))
