"""Keeps a library out of a forked child, where it would wait for threads that are gone."""

from __future__ import annotations

import ctypes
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
        if self._owner != os.getpid():
            self.check()
            self._owner = os.getpid()

    def check(self) -> None:
        if self.inherited:
            raise UnavailableError(after_fork(self._library))


def after_fork(library: str) -> str:
    return (
        f"{library} was started before this process was forked, and cannot work in it. Load the "
        "model after the fork only, or use multiprocessing's 'spawn' method."
    )


def leak(thing: object) -> None:
    """Keep `thing` from ever being destroyed, even when Python exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
