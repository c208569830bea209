"""The errors that stop work on an entry."""

from __future__ import annotations

from sdk.bundle.release import ONLY
from sdk.errors import EdgeError
from sdk.store.race_results import Race


class RejectedError(EdgeError):
    """The entry is refused, and stays so until a higher one comes."""

    def __init__(self, reason: str, race: Race | None = None) -> None:
        super().__init__(reason)
        self.race = race
        # The member of the release that ran `race`.
        self.member = ONLY


class PostponedError(EdgeError):
    """A temporary fault. The entry stays pending, and is tried again."""


class NoSenderError(PostponedError):
    """No host answers the device's requests for a version's files."""


class CancelledError(Exception):
    """The work is no longer wanted. Not an `EdgeError`, so nothing takes it for a verdict."""
