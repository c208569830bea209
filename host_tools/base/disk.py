"""Tells a full disk from a fault of the model, or of the file that was being written."""

import errno
import os
import re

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
