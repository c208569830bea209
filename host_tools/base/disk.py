"""Tells a full disk from a fault of the model, or of the file that was being written."""

import errno
import os
import re
import sqlite3
from pathlib import Path

from sdk.errors import EdgeError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def raise_if_full(error: BaseException) -> None:
    """Raise the `OSError` behind `error`, if that says that a write found no room.

    It is no `EdgeError`, so no step takes it for a reason to leave a variant out and go on.
    """
    cause: BaseException | None = error
    while cause is not None:
        for number in _NO_ROOM:
            said = os.strerror(number)
            if isinstance(cause, OSError) and cause.errno == number:
                raise OSError(number, said, cause.filename2 or cause.filename) from error
            # From another process or a library's own code, only the words arrive.
            if found := re.search(f"{re.escape(said)}(?:: '([^']+)')?", str(cause)):
                raise OSError(number, said, found[1]) from error
        cause = cause.__cause__


def database_trouble(path: Path, cause: sqlite3.DatabaseError, if_damaged: str) -> EdgeError:
    """Only a damaged database is worth giving up, so only that gets the advice `if_damaged`."""
    code = getattr(cause, "sqlite_errorcode", 0) & 0xFF
    if code == sqlite3.SQLITE_BUSY:
        advice = "Try again when the other command has ended."
    elif code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN):
        advice = "Its disk may be full. Free some of the disk, and check that it can be written."
    elif code == sqlite3.SQLITE_READONLY:
        advice = "Check its permissions, and its folder's."
    else:
        advice = if_damaged
    return EdgeError(f"Cannot use {path}: {cause}. {advice}")
