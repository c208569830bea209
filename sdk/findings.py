"""What a device has learnt from sampled live calls. It travels in reports, and holds no input."""

from __future__ import annotations

from msgspec import Struct


class Findings(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One field for each use of the live calls that reports."""
