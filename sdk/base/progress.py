"""How slow work tells its caller what it is doing."""

from __future__ import annotations

from typing import Callable

Progress = Callable[[str], None]


def ignore_progress(text: str) -> None:
    """The `Progress` of a caller that shows none."""


def labelled(progress: Progress, label: str) -> Progress:
    """Start each line with `label`, if there is one."""
    return lambda text: progress(f"{label}: {text}" if label and text else text)
