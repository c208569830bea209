"""The states of an entry, and the health of a version.

These are plain strings and not enums, so that a reader accepts a value that a later release adds.
"""

from typing import Final


class EntryState:
    """What became of one device's entry for one model."""

    # The device has not finished with the entry, or has not seen it yet.
    PENDING: Final = "pending"
    # Apps get the entry's version.
    ACTIVE: Final = "active"
    # The entry's version is installed as a shadow, so no app gets it.
    SHADOW: Final = "shadow"
    # The device refused the entry, and kept what it had.
    REJECTED: Final = "rejected"
    # The version was active, and the device has returned to the previous one.
    ROLLED_BACK: Final = "rolled_back"
    # The entry asked for the model's removal, which is done.
    REMOVED: Final = "removed"

    # Commands show the following states. No device stores or reports them.

    # A later deployment has taken the entry's place.
    SUPERSEDED: Final = "superseded"
    # A rollout did not reach the device.
    HELD_BACK: Final = "held_back"
    # The version is active, and one of its stored files is damaged.
    DAMAGED: Final = "damaged"

    # The device has done what the entry asked.
    INSTALLED: Final = (ACTIVE, SHADOW)
    DONE: Final = (*INSTALLED, REMOVED)


class Health:
    """How an active version fares with the apps' real calls."""

    PROBATION: Final = "probation"
    HEALTHY: Final = "healthy"
    FAILING: Final = "failing"

    ALL: Final = (PROBATION, HEALTHY, FAILING)
