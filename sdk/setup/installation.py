"""What the installer on a device tells the person, or the host, that ran it."""

from __future__ import annotations

from typing import Optional, Tuple

from msgspec import Struct

from sdk.base.paths import SYSTEM_ENVIRONMENT
from sdk.hardware.targets import PLAIN_TARGET, TARGETS
from sdk.setup.diagnosis import Diagnosis


class Installation(Struct, frozen=True):
    name: str
    # The device's public key.
    key: str
    target: str
    upgraded: bool
    # Where the agent looks for its broker.
    broker: Optional[str]
    doctor: Diagnosis
    # The command that installs `sdk` in an app's own environment.
    app_command: str
    notes: Tuple[str, ...]
    # The user name with which the agent logs in at its broker.
    username: Optional[str] = None


def app_advice(app_command: str, target: str) -> list[str]:
    uses_system = TARGETS.get(target, PLAIN_TARGET).uses_system_packages
    kind = ", made with --system-site-packages" if uses_system else ""
    return [
        f"To give your app `sdk`, run this on the device, in its virtual environment{kind}:",
        f"  {app_command}",
        f"{SYSTEM_ENVIRONMENT.as_posix()}/bin/python has it already.",
    ]
