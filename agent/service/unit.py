"""Writes the agent's systemd unit, and starts it."""

from __future__ import annotations

import json
import time
from pathlib import Path

from agent.service.layout import STATE
from agent.service.system import run, succeeds
from agent.systemd import START_SECONDS
from sdk.base.paths import SERVICE, SERVICE_USER, SYSTEM_CONFIG, SYSTEM_ENVIRONMENT
from sdk.captures.folder import captures_beside
from sdk.errors import EdgeError

# An agent that says it is ready and then dies has not come up.
_STEADY_SECONDS = 4

_UNIT = """\
# Written by `edge-agent install`, and again at each upgrade.
# Make changes with `systemctl edit {service}`, which keeps them.
[Unit]
Description=edgeship agent
# Not network-online.target: models must serve with no network.
After=network.target
RequiresMountsFor={store}
StartLimitIntervalSec=0

[Service]
Type=notify
# The launcher verifies any upgrade, and then becomes the agent.
ExecStart={environment}/bin/python -m agent.upgrades.launcher --config {config}
User={user}
Group={user}
SyslogIdentifier={service}
Environment=PYTHONNOUSERSITE=1
Restart=always
RestartSec=2
TimeoutStartSec={start_seconds}
WatchdogSec=60
KillMode=mixed
# A model that is killed for memory fails by itself.
OOMPolicy=continue

# Apps read the store.
UMask=0022
StateDirectory={state}
ReadWritePaths={writable}
ProtectSystem=strict
ProtectHome=yes
PrivateTmp=yes

# Left out on purpose: PrivateDevices, DeviceAllow and ProtectClock hide the GPU and the Edge TPU,
# and MemoryDenyWriteExecute stops runtimes that compile code.
NoNewPrivileges=yes
CapabilityBoundingSet=
LockPersonality=yes
ProtectControlGroups=yes
ProtectHostname=yes
ProtectKernelLogs=yes
ProtectKernelModules=yes
ProtectKernelTunables=yes
RestrictNamespaces=yes
RestrictRealtime=yes
RestrictSUIDSGID=yes
# libusb learns of devices through netlink.
RestrictAddressFamilies=AF_UNIX AF_INET AF_INET6 AF_NETLINK
SystemCallArchitectures=native
SystemCallFilter={calls}
SystemCallErrorNumber=EPERM

[Install]
WantedBy=multi-user.target
"""


def systemd_version() -> int | None:
    try:
        return int(run("systemctl", "--version").split()[1])
    except (EdgeError, IndexError, ValueError):
        return None


def render_unit(store: str, systemd: int | None = None) -> str:
    # Before 239 there is no such set, and naming it would allow next to nothing.
    old = systemd is not None and systemd < 239
    return _UNIT.format(
        calls="~@clock @module @mount @obsolete @raw-io @reboot @swap"
        if old
        else "@system-service",
        service=SERVICE,
        user=SERVICE_USER,
        environment=SYSTEM_ENVIRONMENT,
        config=SYSTEM_CONFIG,
        start_seconds=START_SECONDS,
        state=STATE.name,
        store=_quoted(store),
        writable=" ".join(map(_quoted, _writable(Path(store)))),
    )


def _writable(store: Path) -> list[str]:
    """Name no path inside the state's folder: the agent could make it a link to anywhere."""
    # The dash lets the service start though the folder is missing.
    folders = (("", store.resolve()), ("-", captures_beside(store).resolve()))
    outside = [f"{dash}{folder}" for dash, folder in folders if STATE not in folder.parents]
    return [str(STATE), *outside]


def _quoted(path: str) -> str:
    return json.dumps(path, ensure_ascii=False).replace("%", "%%")


def restart() -> None:
    """Restart the service. Raise, quoting its log, unless it comes up and stays up."""
    run("systemctl", "daemon-reload")
    if succeeds("systemctl", "restart", SERVICE):
        started = _state()
        time.sleep(_STEADY_SECONDS)
        if "ActiveState=active" in started and _state() == started:
            return
    try:
        said = run("journalctl", "--unit", SERVICE, "--lines", "12", "--output", "cat", "--quiet")
    except EdgeError:
        said = ""
    raise EdgeError("\n  ".join(["The service did not come up.", *said.splitlines()]))


def _state() -> list[str]:
    return run("systemctl", "show", "--property", "ActiveState,MainPID", SERVICE).split()
