"""Checks the options that say how a deployment goes out and when it counts as done."""

from dataclasses import dataclass, replace

from host_tools.deployment.rollout.shares import Share
from host_tools.deployment.rollout.waves import Policy
from sdk.errors import InputError
from sdk.setup.options import check_timeout


@dataclass(frozen=True)
class Pacing:
    timeout: float
    min_active: Share | None
    detach: bool
    staged: Policy | None

    @property
    def insists(self) -> bool:
        """Whether offline devices are waited for until the timeout, as with --min-active."""
        return self.min_active is not None

    def needed(self, devices: int) -> int:
        """How many of the chosen devices must become active."""
        if self.min_active is None:
            return 0 if self.detach else devices
        if (needed := self.min_active.of(devices)) > devices:
            raise InputError(
                f"--min-active is {needed}, and only {devices} devices are chosen. Lower it."
            )
        return needed


def check_pacing(
    timeout: float,
    min_active: int | str | None,
    detach: bool = False,
    canary: int | str | None = None,
    **watching: float | None,
) -> Pacing:
    """Check the options together. `watching` holds `Policy` fields, with None for a default."""
    check_timeout(timeout)
    given = {name: value for name, value in watching.items() if value is not None}
    if canary is None and given:
        option = next(iter(given)).replace("_", "-")
        raise InputError(f"--{option} has no effect without --canary. Add that, or leave it out.")
    if detach and (canary is not None or min_active is not None):
        option = "--min-active" if canary is None else "--canary"
        raise InputError(
            f"{option} needs this command to wait, and --detach ends it. Give only one."
        )
    staged = None
    if canary is not None:
        staged = Policy(Share.parse(canary, "--canary"), **given)  # type: ignore[arg-type]
        if staged.soak >= timeout:
            raise InputError(
                f"No wave could pass: --soak is {staged.soak:g} s, and --timeout {timeout:g} s. "
                "Change one."
            )
        # A short --timeout is shared by all the waves.
        wait = min(staged.evidence_seconds, (timeout - staged.soak) / 4)
        staged = replace(staged, evidence_seconds=wait)
    share = None if min_active is None else Share.parse(min_active, "--min-active")
    return Pacing(timeout, share, detach, staged)
