import itertools
import threading
import time

import numpy as np
import pytest

from sdk.bench import feeds
from sdk.bench.conditions import with_conditions
from sdk.bench.results import BenchSweep, Timing
from sdk.bench.stopwatch import time_calls, with_statistics
from sdk.errors import InputError
from sdk.hardware.sensors import Sensors
from sdk.interface import TensorSpec
from sdk.limits import MAX_BENCH_BATCH, MAX_BENCH_INPUT_BYTES, MAX_BENCH_SECONDS, MAX_BENCH_SWEEP


def test_figures_of_known_durations():
    durations = [number / 1000 for number in range(100, 0, -1)]
    found = with_statistics(Timing(variant="v", batch=4), durations)
    assert (found.min_ms, found.p50_ms, found.p95_ms, found.p99_ms) == (1, 50, 95, 99)
    assert (found.max_ms, found.mean_ms, found.calls) == (100, 50.5, 100)
    assert found.samples_per_second == pytest.approx(4 / 0.0505, rel=1e-3)


def test_warming_calls_are_not_counted_and_slow_models_get_enough():
    made = []
    durations = time_calls(lambda: made.append(time.sleep(0.002)), 0.001, least_calls=10)
    assert (len(durations), len(made)) == (10, 11)


def test_sensors_are_read_during_the_calls():
    script = [Sensors(50.0, False, 4.0, "15W"), Sensors(70.0, True, 8.0, "15W")]
    readings = itertools.chain(script, itertools.repeat(Sensors(60.0, False, 6.0, "15W")))
    seen = []

    def read():
        seen.append(next(readings))
        return seen[-1]

    def measure():
        while len(seen) < 3:
            time.sleep(0.005)
        return Timing(variant="v"), 0.0

    found = with_conditions(measure, 0.01, read)
    assert (found.temperature_c, found.throttled, found.power_w) == (70, True, 6)
    assert found.power_mode == "15W"


def test_a_board_that_does_not_tell_gives_no_figure():
    was_read = threading.Event()

    def measure():
        assert was_read.wait(90)
        return Timing(variant="v"), 0.0

    found = with_conditions(measure, 0.01, lambda: was_read.set() or Sensors())
    assert (found.temperature_c, found.throttled, found.power_w) == (None, None, None)


def test_the_batch_axis_is_found_by_its_name():
    specs = [
        TensorSpec("rate", "int64", ()),
        TensorSpec("audio", "float32", ("batch", "time")),
        TensorSpec("state", "float32", (2, "batch", 8)),
        TensorSpec("mask", "bool", ("?", "?")),
        TensorSpec("anchors", "float32", ("count", 4)),
    ]
    shapes = {"rate": (), "audio": (1, 9), "state": (2, 1, 8), "mask": (1, 9), "anchors": (7, 4)}
    wanted = {**shapes, "audio": (5, 9), "state": (2, 5, 8), "mask": (5, 9)}
    assert feeds.with_batch(specs, shapes, 5) == wanted


def test_a_fixed_batch_takes_only_its_own_size():
    specs, shapes = [TensorSpec("x", "float32", (2, 4))], {"x": (2, 4)}
    assert feeds.with_batch(specs, shapes, 2) == shapes
    with pytest.raises(InputError, match="fixed batch size"):
        feeds.with_batch(specs, shapes, 4)


def test_larger_inputs_repeat_the_real_values():
    [feed] = feeds.fitted(
        [{"ids": np.array([[7, 8]]), "rate": np.array(3)}], {"ids": (2, 3), "rate": ()}
    )
    assert feed["ids"].tolist() == [[7, 8, 7], [7, 8, 7]]
    assert feed["rate"].shape == ()
    with pytest.raises(InputError, match="limit of 1 GiB"):
        feeds.fitted([{"x": np.zeros((1, 1), np.uint8)}], {"x": (1, MAX_BENCH_INPUT_BYTES + 1)})


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"batches": (0,)}, "1 to 4096"),
        ({"batches": (1.5,)}, "1 to 4096"),
        ({"batches": (MAX_BENCH_BATCH + 1,)}, "1 to 4096"),
        ({"threads": (MAX_BENCH_BATCH + 1,)}, "1 to 4096"),
        ({"batches": tuple(range(1, MAX_BENCH_SWEEP + 2))}, "up to 16"),
        ({"seconds": MAX_BENCH_SECONDS + 0.1}, "up to 600"),
        ({"seconds": float("nan")}, "up to 600"),
        ({"seconds": 0}, "more than 0"),
        ({"shapes": {"x": (0, 4)}}, "1 or more"),
    ],
)
def test_a_sweep_is_bounded(wrong, words):
    with pytest.raises(InputError, match=words):
        BenchSweep(**wrong)
