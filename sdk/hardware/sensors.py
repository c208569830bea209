"""Heat and power, which decide whether a timing can be believed."""

from __future__ import annotations

import re
import subprocess
from pathlib import Path
from typing import Optional

from msgspec import Struct

from sdk.hardware.sysfs import find, read_number, read_text
from sdk.limits import KIB

_PROCESSOR_ZONE = re.compile(r"cpu|gpu|soc|tj-|x86_pkg", re.IGNORECASE)
_CLOCK_COOLER = re.compile(r"cpufreq|devfreq|(cpu|gpu)-balanced", re.IGNORECASE)
# Low voltage, clock capped, throttled, soft heat limit: now, as opposed to since boot.
_PI_THROTTLED_NOW = 0xF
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
    readings = [
        read_number(zone / "temp")
        for zone in find(root / "sys/class/thermal", "thermal_zone*")
        if _PROCESSOR_ZONE.search(read_text(zone / "type"))
    ]
    # A Jetson sensor that is switched off reads -256 degrees.
    real = [reading for reading in readings if reading is not None and reading > -100_000]
    return round(max(real) / 1000, 1) if real else None


def _throttled(root: Path) -> Optional[bool]:
    flags = _pi_flags(root)
    if flags is not None:
        return bool(flags & _PI_THROTTLED_NOW)
    states = [
        read_number(cooler / "cur_state")
        for cooler in find(root / "sys/class/thermal", "cooling_device*")
        if _CLOCK_COOLER.search(read_text(cooler / "type"))
    ]
    return any(states) if any(state is not None for state in states) else None


def _pi_flags(root: Path) -> Optional[int]:
    for path in find(root / "sys/devices/platform", "soc*/*firmware/get_throttled"):
        if (flags := read_number(path, 16)) is not None:
            return flags
    try:
        command = [str(root / "usr/bin/vcgencmd"), "get_throttled"]
        answer = subprocess.run(command, capture_output=True, timeout=1).stdout
        return int(answer.partition(b"throttled=")[2], 16)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return None


def _power(root: Path) -> Optional[float]:
    watts = {}
    for label in find(root / "sys/bus/i2c/devices", "*/hwmon/hwmon*/in[1-3]_label"):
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
