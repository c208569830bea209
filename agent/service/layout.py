"""Everything that the installer puts on a device, beside the config and the store."""

from pathlib import Path

from sdk.base.paths import SERVICE, SYSTEM_CONFIG, SYSTEM_ENVIRONMENT, SYSTEM_STORE

PROGRAMS = SYSTEM_ENVIRONMENT.parent
ENVIRONMENTS = PROGRAMS / "environments"
STATE = SYSTEM_STORE.parent
PREVIOUS_CONFIG = SYSTEM_CONFIG.with_suffix(".toml.previous")
COMMAND = Path("/usr/local/bin/edge-agent")
UNIT = Path(f"/etc/systemd/system/{SERVICE}.service")
UDEV_RULES = Path("/etc/udev/rules.d/70-edgeship-edgetpu.rules")
LOCK = Path("/run/edgeship-install.lock")
# The unit hides these from the service.
HIDDEN = ("/home", "/root", "/run/user", "/tmp", "/var/tmp")


def is_hidden(path: Path) -> bool:
    return any(Path(folder) in (path, *path.parents) for folder in HIDDEN)
