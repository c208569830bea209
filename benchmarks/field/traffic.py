"""A month's traffic of an agent with findings to report, a shadow and captures, once calls stop."""

import json
import logging
import subprocess
import sys
from collections.abc import Iterator

from benchmarks import fleet_idle
from benchmarks.field.cases import TEXT
from benchmarks.field.device import App, Device
from benchmarks.report import Row
from sdk.findings import DriftState

_TITLE = "With an audit, drift, a shadow and capture"


def monthly_traffic() -> Iterator[Row]:
    if not fleet_idle.can_be_measured():
        yield fleet_idle.NOT_RUN
        return
    command = ["unshare", "--net", sys.executable, "-m", __name__]
    seen = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    yield fleet_idle.month_row(_TITLE, json.loads(seen))


def _measure() -> dict[str, float]:
    with fleet_idle.tls_rig() as rig:
        device = Device(rig, TEXT, capture=True)
        device.install("lossy")
        device.install("next", shadow=True)

        def has_findings() -> bool:
            found = device.findings()
            audit, drift, shadow = found.audit, found.drift, found.shadow
            is_judged = drift and drift.state in DriftState.VERDICTS
            return bool(is_judged and audit and audit.calls and shadow and shadow.calls >= 20)

        with App(TEXT, 100) as app:
            if not app.until(has_findings, 300):
                raise SystemExit(f"The agent has too little to report: {device.findings()}")
        fleet_idle.count_quiet(rig)  # So that the next count spans a keepalive's whole interval.
        quiet = fleet_idle.count_quiet(rig)
        return {**quiet, **fleet_idle.count_events(rig, device.agent)}


if __name__ == "__main__":
    logging.disable()
    print(json.dumps(_measure()))
