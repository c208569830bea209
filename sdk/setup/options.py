"""Checks of the options that both `edge` and `edge-agent` take."""

from __future__ import annotations

from sdk.errors import InputError


def check_timeout(timeout: float) -> None:
    if not 0 < timeout < float("inf"):
        raise InputError(f"--timeout is {timeout:g}. Give seconds, above 0.")


def check_max_threads(max_threads: int | None) -> None:
    if max_threads is not None and not (isinstance(max_threads, int) and 0 < max_threads < 2**16):
        raise InputError(f"--max-threads is {max_threads}. Give a number of threads, 1 or more.")
