"""Reads the board's heat and power, which decide whether a timing can be trusted."""

from __future__ import annotations

import re
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Optional

from msgspec import Struct

from sdk.hardware.sysfs import find, read_number, read_text
from sdk.limits import KIB

_PROCESSOR_ZONE = re.compile(r"cpu|gpu|soc|tj-|x86_pkg", re.IGNORECASE)
_CLOCK_COOLER = re.compile(r"cpufreq|devfreq|(cpu|gpu)-balanced", re.IGNORECASE)
# Low voltage, clock capped, throttled, soft heat limit: now, as opposed to since boot.
_PI_THROTTLED_NOW = 0xF
_PI_THROTTLES_AT_C = 80
# A sensor that is switched off reads -256 degrees on a Jetson, and -89.7 on an Edge TPU.
_COLDEST_MILLIDEGREES = -60_000
_TOTAL_RAILS = ("VDD_IN", "VIN")


class Sensors(Struct, frozen=True):
    """A field is None where the board does not tell."""

    # The temperature of the hottest processor.
    temperature_c: Optional[float] = None
    # True if heat or a weak power supply is holding the clocks down.
    throttled: Optional[bool] = None
    power_w: Optional[float] = None
    # A Jetson's nvpmodel mode, such as "15W" or "MAXN".
    power_mode: Optional[str] = None


def read_sensors(root: Path = Path("/")) -> Sensors:
    return Sensors(_temperature(root), _throttled(root), _power(root), _power_mode(root))


def _temperature(root: Path) -> Optional[float]:
    return _hottest([*_processor_zones(root), *_edge_tpus(root)])


def _processor_zones(root: Path) -> list[Path]:
    zones = find(root / "sys/class/thermal", "thermal_zone*")
    return [zone for zone in zones if _PROCESSOR_ZONE.search(read_text(zone / "type"))]


def _edge_tpus(root: Path) -> list[Path]:
    """Return the folders of the PCIe Edge TPUs. A USB accelerator has none."""
    return find(root / "sys/class/apex", "apex_*")


def _hottest(folders: list[Path]) -> Optional[float]:
    readings = (read_number(folder / "temp") for folder in folders)
    real = [each for each in readings if each is not None and each > _COLDEST_MILLIDEGREES]
    return round(max(real) / 1000, 1) if real else None


def _throttled(root: Path) -> Optional[bool]:
    answers = [
        _pi_is_throttled(root),
        *map(_edge_tpu_is_throttled, _edge_tpus(root)),
        *(
            read_number(cooler / "cur_state")
            for cooler in find(root / "sys/class/thermal", "cooling_device*")
            if _CLOCK_COOLER.search(read_text(cooler / "type"))
        ),
    ]
    return any(answers) if any(answer is not None for answer in answers) else None


def _pi_is_throttled(root: Path) -> Optional[bool]:
    # Sysfs has these flags too, but a read of `get_throttled` makes the kernel log a stack trace.
    with suppress(OSError, ValueError, subprocess.TimeoutExpired):
        command = [str(root / "usr/bin/vcgencmd"), "get_throttled"]
        answer = subprocess.run(command, capture_output=True, timeout=1).stdout
        return bool(int(answer.partition(b"throttled=")[2], 16) & _PI_THROTTLED_NOW)
    for monitor in find(root / "sys/class/hwmon", "hwmon*"):
        if read_text(monitor / "name") == "rpi_volt":
            is_hot = (_hottest(_processor_zones(root)) or 0) >= _PI_THROTTLES_AT_C
            return is_hot or bool(read_number(monitor / "in0_lcrit_alarm"))
    return None


def _edge_tpu_is_throttled(folder: Path) -> Optional[bool]:
    """The driver halves the clock at the first trip point."""
    reading, trip_point = read_number(folder / "temp"), read_number(folder / "trip_point0_temp")
    return None if reading is None or trip_point is None else reading >= trip_point


def _power(root: Path) -> Optional[float]:
    watts, devices = {}, root / "sys/bus/i2c/devices"
    # AGX Thor measures its input with an INA238, which has one rail and gives the power itself.
    for label in find(devices, "*/hwmon/hwmon*/label"):
        rail, microwatts = read_text(label), read_number(label.with_name("power1_input"))
        if rail in _TOTAL_RAILS and microwatts is not None:
            watts[rail] = microwatts / 1e6
    for label in find(devices, "*/hwmon/hwmon*/in[1-3]_label"):
        channel = label.name[len("in")]
        millivolts = read_number(label.with_name(f"in{channel}_input"))
        milliamps = read_number(label.with_name(f"curr{channel}_input"))
        if millivolts is not None and milliamps is not None:
            watts[read_text(label)] = millivolts * milliamps / 1e6
    # AGX Orin measures its memory rail twice: it is also a part of VIN_SYS_5V0.
    for rail in ("NC", "VDDQ_VDD2_1V8AO"):
        watts.pop(rail, None)
    total = next((watts[rail] for rail in _TOTAL_RAILS if rail in watts), sum(watts.values()))
    return round(total, 2) if watts else None


def _power_mode(root: Path) -> Optional[str]:
    status = re.search(r"pmode:(\d+)", read_text(root / "var/lib/nvpmodel/status"))
    if not status:
        return None
    number = int(status[1])
    modes = read_text(root / "etc/nvpmodel.conf", 256 * KIB)
    mode = re.search(rf"^\s*< *POWER_MODEL +ID={number} +NAME=([^\s>]+)", modes, re.MULTILINE)
    return mode[1] if mode else f"mode {number}"
