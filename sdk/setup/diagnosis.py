"""What `doctor` finds, on a device or a host."""

from __future__ import annotations

from typing import Optional, Tuple

from msgspec import Struct

from sdk.base.text import format_size
from sdk.hardware.board import Board
from sdk.hardware.capability import Capability
from sdk.hardware.sensors import Sensors
from sdk.protocol.requests import Query


class Finding(Struct, frozen=True):
    subject: str
    # One of "ok", "problem", or "note" for something that is absent but not needed.
    level: str
    detail: str
    fix: Optional[str] = None


class Diagnosis(Struct, frozen=True):
    agent: str
    board: Board
    sensors: Sensors
    capabilities: Tuple[Capability, ...]
    findings: Tuple[Finding, ...]


class DoctorRequest(Query[Optional[Diagnosis]], frozen=True, omit_defaults=True):
    action = "doctor"
    # Try the runtimes again.
    afresh: Optional[bool] = None
    # While the runtimes are being tried, answer None. The host then asks again.
    patient: Optional[bool] = None


def has_problem(findings: Tuple[Finding, ...]) -> bool:
    return any(finding.level == "problem" for finding in findings)


def describe_board(board: Board) -> str:
    parts = [
        board.model,
        board.os,
        board.jetpack and f"JetPack {board.jetpack}",
        f"{board.cores} cores ({' '.join([board.machine or 'unknown', *board.features])})",
        board.memory_bytes and format_size(board.memory_bytes),
        f"Python {board.python}",
    ]
    return ", ".join(str(part) for part in parts if part)


def format_findings(findings: Tuple[Finding, ...]) -> list[str]:
    width = max(len(finding.subject) for finding in findings)
    lines = []
    for finding in findings:
        lines.append(f"{finding.level:<8} {finding.subject:<{width}}  {finding.detail}")
        if finding.fix:
            lines.append(f"{'':<8} {'':<{width}}  Fix: {finding.fix}")
    return lines
