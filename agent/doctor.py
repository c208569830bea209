"""Says what this device can run, and the command that fixes what it cannot."""

from __future__ import annotations

import shutil
import sys
from pathlib import Path
from typing import Iterator, Sequence

from agent.job import Job
from agent.race.probe import probe_all
from agent.serving import access
from sdk.base.paths import SERVICE, SERVICE_USER, SYSTEM_ENVIRONMENT
from sdk.base.text import format_size
from sdk.hardware.board import Board, read_board
from sdk.hardware.capability import Capability
from sdk.hardware.fixes import match_libedgetpu
from sdk.hardware.installed import find_present
from sdk.hardware.packages import LIBEDGETPU, LITERT, fits_libedgetpu, tensorflow_of
from sdk.hardware.sensors import Sensors, read_sensors
from sdk.hardware.targets import ALL_ACCELERATORS, expected_providers, plugged_in
from sdk.limits import LOW_DISK_BYTES
from sdk.runtimes.backends import BACKENDS, find_backend
from sdk.setup.diagnosis import Diagnosis, Finding, describe_board
from sdk.store.reader import Store
from sdk.version import VERSION


def diagnose(store: Store, capabilities: Sequence[Capability]) -> Diagnosis:
    board, sensors = read_board(), read_sensors()
    findings = (
        _board(board),
        *_sensors(sensors),
        *_runtimes(board, capabilities),
        *_libedgetpu(board, capabilities),
        _disk(store),
        access.finding(store),
    )
    return Diagnosis(VERSION, board, sensors, tuple(capabilities), findings)


def diagnose_every_backend(store: Store, job: Job) -> Diagnosis:
    """Try the backends afresh. One that only apps use, and no race, counts if it is installed."""
    found = zip(BACKENDS, probe_all(job, BACKENDS))
    return diagnose(store, [each for backend, each in found if backend.variants or each.version])


def _board(board: Board) -> Finding:
    if board.bits != 64:
        detail = f"{describe_board(board)}: a {board.bits}-bit system, which has no runtime wheels"
        return Finding("board", "problem", detail, "install the 64-bit operating system")
    return Finding("board", "ok", describe_board(board))


def _sensors(sensors: Sensors) -> Iterator[Finding]:
    readings = [
        sensors.temperature_c is not None and f"{sensors.temperature_c:.0f} C",
        sensors.power_w is not None and f"{sensors.power_w:.1f} W",
        sensors.power_mode and f"power mode {sensors.power_mode}",
        sensors.throttled is not None and ("throttled" if sensors.throttled else "not throttled"),
    ]
    detail = ", ".join(reading for reading in readings if reading)
    if sensors.throttled:
        yield Finding("heat, power", "problem", detail, "check the cooling and the power supply")
    elif detail:
        yield Finding("heat, power", "ok", detail)


def _runtimes(board: Board, capabilities: Sequence[Capability]) -> Iterator[Finding]:
    working = {each.provider for each in capabilities if each.works}
    expected = expected_providers(board.kind)
    lacking = _lacking_hardware()
    unmentioned = []
    for each in capabilities:
        subject = f"{each.runtime} on {each.provider}"
        if each.works:
            parts = (each.version, each.hardware, each.busy and "in use by another process")
            yield Finding(subject, "ok", ", ".join(part for part in parts if part))
        elif each.version is None and each.provider in lacking.keys() - expected:
            # Its fix would be of no use, and may replace a runtime that works.
            unmentioned.append(f"no {lacking[each.provider]}")
        elif each.version is not None or not find_backend(each.runtime, each.provider).rare:
            needed = each.provider in expected and not working.intersection(expected)
            broken = each.provider == "cpu" and (each.version is not None or not working)
            level = "problem" if needed or broken else "note"
            yield Finding(
                subject, level, each.reason or "it does not work here", _for_service(each.fix)
            )
    if unmentioned:
        yield Finding("accelerators", "note", ", ".join(dict.fromkeys(unmentioned)))


def _libedgetpu(board: Board, capabilities: Sequence[Capability]) -> Iterator[Finding]:
    """A mismatched pair opens the Edge TPU, and crashes only when it loads a model."""
    present = find_present(board, [LITERT], LIBEDGETPU)
    version = next((each.version for each in capabilities if each.runtime == "litert"), None)
    if present.driver is None or version is None:
        return
    # Both packages may be installed, so the version that the probe saw tells which is in use.
    is_ai_edge = present.versions.get("ai-edge-litert") == version
    litert = "ai-edge-litert" if is_ai_edge else "tflite-runtime"
    if fits_libedgetpu(present.driver, litert, version):
        yield Finding(LIBEDGETPU.name, "ok", f"{present.driver}, which fits {litert} {version}")
        return
    major, minor = tensorflow_of(present.driver)
    detail = (
        f"Version {present.driver} was built for TensorFlow {major}.{minor}, so {litert} {version} "
        "may crash when it loads a model on the Edge TPU."
    )
    yield Finding(LIBEDGETPU.name, "problem", detail, _for_service(match_libedgetpu(present)))


def _lacking_hardware() -> dict[str, str]:
    """Map each provider whose accelerator is not plugged in to that accelerator's name."""
    found = plugged_in()
    lacking = (each for each in ALL_ACCELERATORS if each not in found)
    return {provider: each.name for each in lacking for provider in each.providers}


def _for_service(fix: str | None) -> str | None:
    """Return the fix, adapted to the service's root-owned environment and its own user."""
    if fix is None or SYSTEM_ENVIRONMENT.parent not in Path(sys.prefix).parents:
        return fix
    fix = fix.replace(sys.executable, f"sudo {SYSTEM_ENVIRONMENT}/bin/python")
    return fix.replace('"$USER"', f"{SERVICE_USER} && sudo systemctl restart {SERVICE}")


def _disk(store: Store) -> Finding:
    existing = next(folder for folder in (store.root, *store.root.parents) if folder.exists())
    free = shutil.disk_usage(existing).free
    detail = f"{store.root}, {format_size(free)} free"
    if free < LOW_DISK_BYTES:
        return Finding("store", "problem", detail, "free some space, or run `edge remove NAME`")
    return Finding("store", "ok", detail)
