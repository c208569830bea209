"""Runs a task inside one of the evaluator's processes, below every app's priority."""

from __future__ import annotations

import contextlib
import importlib
import os
import pickle
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any

from sdk.base.process import dump_no_memory


def carry_out(work: bytes, yields: bool) -> tuple[Any, str | None, float]:
    """Return the task's result, its fault if any, and this process's processor time so far."""
    _prepare()
    # Linux may share the processor between sessions first, and this process leads one.
    _set("autogroup", "19" if yields else "0")
    try:
        return _thread(yields).submit(_run, work).result(), None, time.process_time()
    except Exception as error:
        # Only its type and place: the text may quote an input.
        place = traceback.extract_tb(error.__traceback__)[-1]
        fault = f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}"
        return None, fault, time.process_time()


def _run(work: bytes) -> Any:
    function, arguments = pickle.loads(work)
    module, _, name = function.partition(":")
    return getattr(importlib.import_module(module), name)(*arguments)


@lru_cache(None)
def _prepare() -> None:
    dump_no_memory()
    _set("oom_score_adj", "1000")  # When memory runs out, it goes before any app.


@lru_cache(None)
def _thread(yields: bool) -> ThreadPoolExecutor:
    """A thread cannot raise its priority again, so each priority has its own."""
    return ThreadPoolExecutor(1, initializer=_yield_to_all if yields else None)


def _yield_to_all() -> None:
    # Unlike a nice thread, such a thread loses its core the moment that an app wants it.
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))


def _set(setting: str, value: str) -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self", setting).write_text(value, "ascii")
