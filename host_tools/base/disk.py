"""Tells a full disk from a fault of the model, or of the file that was being written."""

import errno
import os
import re

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def raise_if_full(error: BaseException) -> None:
    """Raise the `OSError` behind `error`, if that says that a write found no room.

    An `OSError` is not an `EdgeError`, so no build step skips a variant over it and carries on.
    """
    cause: BaseException | None = error
    while cause is not None:
        for number in _NO_ROOM:
            text = os.strerror(number)
            if isinstance(cause, OSError) and cause.errno == number:
                raise OSError(number, text, cause.filename2 or cause.filename) from error
            # From another process or a library's native code, only the error's text arrives.
            if found := re.search(f"{re.escape(text)}(?:: '([^']+)')?", str(cause)):
                raise OSError(number, text, found[1]) from error
        cause = cause.__cause__
