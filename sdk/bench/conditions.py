"""Records what can distort a timing while it is taken: other work, heat and power."""

from __future__ import annotations

import threading
from typing import Callable

from msgspec.structs import replace

from sdk.bench.results import Timing
from sdk.hardware.load import LoadMeter
from sdk.hardware.sensors import Sensors, read_sensors

_READINGS = 4
_MOST_SECONDS_APART = 1.0


def with_conditions(
    measure: Callable[[], tuple[Timing, float]],
    seconds: float,
    read: Callable[[], Sensors] = read_sensors,
) -> Timing:
    """Run `measure`, which takes about `seconds` and also gives its own processor time."""
    readings: list[Sensors] = []
    done = threading.Event()

    def keep_reading() -> None:
        # Power falls as soon as the calls end, so only readings during them count.
        while not done.wait(min(seconds / _READINGS, _MOST_SECONDS_APART)):
            readings.append(read())

    meter, reader = LoadMeter(), threading.Thread(target=keep_reading, daemon=True)
    reader.start()
    meter.start_round()
    try:
        timing, cpu_seconds = measure()
        meter.end_round(cpu_seconds)
    finally:
        done.set()
        reader.join()
    heat = [each.temperature_c for each in readings if each.temperature_c is not None]
    throttling = [each.throttled for each in readings if each.throttled is not None]
    power = [each.power_w for each in readings if each.power_w is not None]
    return replace(
        timing,
        under_load=meter.under_load,
        temperature_c=max(heat, default=None),
        throttled=any(throttling) if throttling else None,
        power_w=round(sum(power) / len(power), 2) if power else None,
        power_mode=readings[-1].power_mode if readings else None,
    )
