"""Runs one command as the service would run it: as its user, and inside its sandbox.

It writes a unit, because `systemd-run` refuses a setting that an older systemd does not know and
needs D-Bus to wait. A unit file is read exactly as the service's own is.
"""

from __future__ import annotations

import re
import tempfile
from pathlib import Path
from typing import Iterator

from agent.service.layout import UNIT
from agent.service.system import run, succeeds
from sdk.base.paths import SERVICE
from sdk.errors import EdgeError

_TRIAL = Path(f"/run/systemd/system/{SERVICE}-trial.service")
# The service's settings that are about when it runs, and not about what it can reach.
_LIFECYCLE = ("Type", "ExecStart", "Restart", "RestartSec", "TimeoutStartSec", "WatchdogSec")
# Someone may add these with `systemctl edit`, and they decide whether a runtime works.
_ADDITIONS = (
    *("EnvironmentFile", "SupplementaryGroups", "AmbientCapabilities"),
    *("PrivateDevices", "DevicePolicy", "DeviceAllow"),
)
_TEMPLATE = """\
[Unit]
Description=edgeship's trial of the runtimes
CollectMode=inactive-or-failed

[Service]
{sandbox}
Type=oneshot
ExecStart={command}
SuccessExitStatus=1
TimeoutStartSec={seconds}
StandardOutput=file:{output}
StandardError=file:{errors}
"""


def run_sandboxed(unit: str, command: str, seconds: int) -> tuple[bytes, str]:
    """Return the command's output, and its errors or else systemd's. `unit` is the unit's text."""
    drop_ins = sorted(UNIT.with_name(f"{UNIT.name}.d").glob("*.conf"))
    sandbox = sandbox_of(unit, [path.read_text("utf-8", "replace") for path in drop_ins])
    with tempfile.TemporaryDirectory(prefix="edgeship-", dir="/run") as folder:
        output, errors, failure = Path(folder, "output"), Path(folder, "errors"), ""
        output.touch()
        errors.touch()
        text = _TEMPLATE.format(
            sandbox="\n".join(sandbox),
            command=command,
            seconds=seconds,
            output=output,
            errors=errors,
        )
        try:
            _TRIAL.write_text(text, "utf-8")
            run("systemctl", "daemon-reload")
            run("systemctl", "start", _TRIAL.name, timeout=seconds + 120)
        except EdgeError as error:
            failure = str(error)
        finally:
            succeeds("systemctl", "stop", _TRIAL.name)  # After Ctrl-C, it is still running.
            _TRIAL.unlink(missing_ok=True)
        return output.read_bytes(), errors.read_text("utf-8", "replace").strip() or failure


def sandbox_of(unit: str, drop_ins: list[str]) -> list[str]:
    """The unit's lines that shape its sandbox, followed by the drop-ins' changes to them."""
    names = {name for name, _ in _service_settings(unit)}.difference(_LIFECYCLE).union(_ADDITIONS)
    settings = (setting for text in (unit, *drop_ins) for setting in _service_settings(text))
    return [f"{name}={value}" for name, value in settings if name in names]


def _service_settings(text: str) -> Iterator[tuple[str, str]]:
    section = ""
    uncommented = re.sub(r"(?m)^[ \t]*[#;].*\n?", "", text)
    for line in map(str.strip, uncommented.replace("\\\n", " ").splitlines()):
        name, equals, value = line.partition("=")
        if line.startswith("["):
            section = line
        elif equals and section == "[Service]":
            yield name.strip(), value.strip()
