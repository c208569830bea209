"""Keeps a library out of a forked child, where it would wait for threads that are gone."""

from __future__ import annotations

import os

from sdk.errors import UnavailableError


class ProcessClaim:
    def __init__(self, library: str) -> None:
        self._library = library
        self._owner: int | None = None

    @property
    def inherited(self) -> bool:
        return self._owner not in (None, os.getpid())

    def make(self) -> None:
        """Note that the library is about to be used here, or raise if it was before a fork."""
        if self._owner is None:
            self._owner = os.getpid()
        elif self._owner != os.getpid():
            raise UnavailableError(
                f"{self._library} was started before this process was forked, and cannot work in "
                "it. Load the model after the fork only, or use multiprocessing's 'spawn' method."
            )
