"""Tells the user, after Ctrl-C, what state a command has left things in."""

import functools
from collections.abc import Callable
from typing import Any

import typer

Command = Callable[..., None]

REPEAT = "Run the same command again to finish it."
UNCHANGED = "Nothing was changed."
UNSENT = "The command had sent nothing new to any device."
WHOLE = "The output is either complete or not written, and the input is unchanged."


def if_interrupted(aftermath: str) -> Callable[[Command], Command]:
    """Give a command the sentence that it prints after Ctrl-C.

    Code that knows more can add notes to the interrupt. They are printed first.
    """

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**given: Any) -> None:
            try:
                command(**given)
            except (KeyboardInterrupt, typer.Abort) as interrupt:
                # A note means that the command got as far as the devices, so UNSENT is untrue.
                if aftermath != UNSENT or not _notes(interrupt):
                    interrupt.add_note(aftermath)
                raise

        wrapper.aftermath = aftermath  # type: ignore[attr-defined]
        return wrapper

    return decorate


def describe_interrupt(interrupt: BaseException) -> str:
    """An interrupt without notes came before the command began."""
    return " ".join(["Interrupted.", *(_notes(interrupt) or [UNCHANGED])])


def _notes(interrupt: BaseException | None) -> list[str]:
    if interrupt is None:
        return []
    return [*_notes(interrupt.__cause__), *getattr(interrupt, "__notes__", [])]
