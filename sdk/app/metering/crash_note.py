"""Tells an app that crashed inside a model from one that was stopped, or crashed elsewhere.

Python's `faulthandler` writes the threads' stacks on a fatal signal such as SIGSEGV, and never on
SIGTERM or SIGKILL. The app points it at a file that the agent holds too, and calls each model
through a function that is named after the model.
"""

from __future__ import annotations

import re
from typing import Callable

from sdk.interface import Tensors
from sdk.ipc.messages import Subject

_FRAME = re.compile(r" in edgeship:([\w.-]+):([0-9a-f]{64}):?([\w.-]*)$", re.MULTILINE)


def named_after(
    subject: Subject, call: Callable[[Tensors], Tensors]
) -> Callable[[Tensors], Tensors]:
    """Rename the function `call`, which must be this version's alone, and return it."""
    member = f":{subject.member}" if subject.member else ""
    name = f"edgeship:{subject.model}:{subject.version}{member}"
    call.__code__ = call.__code__.replace(co_name=name)
    return call


def culprit(note: str) -> Subject | None:
    """Return the version that was running on the thread that crashed, if there was one.

    A thread with no Python stack may be a camera's as well as a runtime's, so it blames no one.
    """
    if "Fatal Python error" not in note:
        return None
    found = set(_FRAME.findall(note.partition("Current thread")[2].partition("\n\n")[0]))
    try:
        return Subject(*found.pop()) if len(found) == 1 else None
    except ValueError:
        return None
