"""Keeps TF32 out of the providers of ONNX Runtime that have no option for it.

Their only switch is a variable of the whole process. TensorRT also records that variable in an
engine, and may refuse the engine under another value.
"""

from __future__ import annotations

import os
from contextlib import contextmanager
from typing import Iterator

_VARIABLE = "NVIDIA_TF32_OVERRIDE"
# The user's own value, once `forbid` has replaced it.
_replaced: dict[str, str | None] = {}


def forbid() -> None:
    """Turn TF32 off for good. NVIDIA's libraries read this as late as a thread's first call."""
    _replaced.setdefault(_VARIABLE, os.environ.get(_VARIABLE))
    os.environ[_VARIABLE] = "0"


@contextmanager
def users_setting() -> Iterator[None]:
    """Restore the user's setting, to open an engine that was not built under `forbid`."""
    if not _replaced:
        yield
        return
    if (value := _replaced[_VARIABLE]) is None:
        os.environ.pop(_VARIABLE, None)
    else:
        os.environ[_VARIABLE] = value
    try:
        yield
    finally:
        forbid()
