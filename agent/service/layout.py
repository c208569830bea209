"""The installer's options, and all that it puts on a device beside the config and the store."""

import argparse
from pathlib import Path

from sdk.base.paths import SERVICE, SYSTEM_CONFIG, SYSTEM_ENVIRONMENT, SYSTEM_STORE
from sdk.hardware.targets import ALL_ACCELERATORS, DEVICE_TARGETS

PROGRAMS = SYSTEM_ENVIRONMENT.parent
ENVIRONMENTS = PROGRAMS / "environments"
STATE = SYSTEM_STORE.parent
PREVIOUS_CONFIG = SYSTEM_CONFIG.with_suffix(".toml.previous")
COMMAND = Path("/usr/local/bin/edge-agent")
UNIT = Path(f"/etc/systemd/system/{SERVICE}.service")
UDEV_RULES = {
    each: Path(f"/etc/udev/rules.d/70-edgeship-{each.providers[0]}.rules")
    for each in ALL_ACCELERATORS
    if each.udev_rules
}
LOCK = Path("/run/edgeship-install.lock")
# The unit hides these from the service.
HIDDEN = ("/home", "/root", "/run/user", "/tmp", "/var/tmp")

INTERRUPTED_INSTALL = (
    "Unless the new agent had already started, the device has the agent that it had before. "
    "Run the same command again to finish."
)


def add_install_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `edge-agent install` and the bare wheel share."""
    targets = f"{', '.join(DEVICE_TARGETS[:-1])} or {DEVICE_TARGETS[-1]}"
    add = parser.add_argument
    add(
        "--config",
        type=Path,
        metavar="FILE",
        required=True,
        help="Use this config from `edge device add -o` or `edge device image`.",
    )
    add("--python", metavar="PATH", help="Run the agent on this Python, in place of the system's.")
    add(
        "--target",
        metavar="KIND",
        help=f"Set the kind of device: {targets}. By default it is detected.",
    )
    add(
        "--package",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="Also install this .whl or .deb file. You can repeat this option.",
    )
    # A host passes this when it will read the device's existing key from the result.
    add("--keep-key", action="store_true", help=argparse.SUPPRESS)


def is_hidden(path: Path) -> bool:
    return any(Path(folder) in (path, *path.parents) for folder in HIDDEN)
