"""Checks of the options that both `edge` and `edge-agent` take."""

from __future__ import annotations

from sdk.errors import InputError


def check_timeout(timeout: float) -> None:
    if not 0 < timeout < float("inf"):
        raise InputError(f"--timeout is {timeout:g}. Give seconds, above 0.")
