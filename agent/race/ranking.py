"""Ranks the timed candidates, and gives each its verdict. It does no I/O."""

from __future__ import annotations

from typing import Iterable, NamedTuple, Sequence

from sdk.bench.candidates import CandidateSpec
from sdk.bundle.manifest import Manifest
from sdk.hardware.capability import Capability
from sdk.store.race_results import Candidate, RaceVerdict

FEWEST_ROUNDS, MOST_ROUNDS = 4, 16
# Differences within the noise are ties, but a noisy race gives away no more than the upper bound.
_LEAST_TIE, _MOST_TIE = 0.02, 0.04
# A candidate whose quickest call is this much slower than the best's needs no further rounds.
_HOPELESS = 1.5


class Timed(NamedTuple):
    spec: CandidateSpec
    snr_db: float
    graph_share: float | None
    # Milliseconds of each round: its median call, and its quickest.
    medians: list[float]
    quickest: list[float]
    # The processor time of one call, in each round.
    costs: list[float]

    @property
    def p50_ms(self) -> float:
        return _median(self.medians)

    @property
    def noise(self) -> float:
        """Roughly the standard error of `p50_ms`, as a share of it."""
        spread = _median(abs(each - self.p50_ms) for each in self.medians) / self.p50_ms
        return float(1.86 * spread / len(self.medians) ** 0.5)


def contenders(results: Sequence[Timed]) -> list[Timed]:
    """Return those that may still win, best first, by the quickest call: load disturbs it least."""
    ranked = sorted(results, key=lambda timed: min(timed.quickest))
    return [each for each in ranked if min(each.quickest) <= _HOPELESS * min(ranked[0].quickest)]


def undecided(finalists: Sequence[Timed]) -> list[Timed]:
    """Return the finalists that need another round, or none if the winner is certain."""
    if not finalists or min(len(timed.medians) for timed in finalists) < FEWEST_ROUNDS:
        return list(finalists)
    leader, *others = sorted(finalists, key=lambda timed: timed.p50_ms)
    rivals = [
        other
        for other in others
        if (noise := leader.noise + other.noise) >= _LEAST_TIE
        and other.p50_ms / leader.p50_ms - 1 <= _MOST_TIE + 3 * noise
    ]
    spent = max(len(timed.medians) for timed in finalists) >= MOST_ROUNDS
    return [leader, *rivals] if rivals and not spent else []


def choose(results: Sequence[Timed]) -> Timed:
    """Pick the winner. On a tie the more accurate wins, then the one with fewer threads."""
    return max(_tied(results), key=_merit)


def _tied(results: Sequence[Timed]) -> list[Timed]:
    by_time = sorted(results, key=lambda timed: timed.p50_ms)
    # One that left after a single round may just have been lucky in it.
    proven = [timed for timed in by_time if len(timed.medians) >= FEWEST_ROUNDS] or by_time
    fastest = proven[0]
    return [
        timed
        for timed in proven
        if timed.p50_ms / fastest.p50_ms - 1
        <= min(max(timed.noise + fastest.noise, _LEAST_TIE), _MOST_TIE)
    ]


def ranked(results: Sequence[Timed]) -> list[Candidate]:
    """Return the candidates with their verdicts, best first."""
    if not results:
        return []
    winner, tied = choose(results), _tied(results)
    return [
        _candidate(winner, RaceVerdict.SELECTED, None),
        *(
            _candidate(timed, RaceVerdict.SLOWER, _why_not(timed, winner, timed in tied))
            for timed in sorted(results, key=lambda timed: timed.p50_ms)
            if timed is not winner
        ),
    ]


def accelerator_unused(
    manifest: Manifest,
    candidates: Sequence[Candidate],
    wanted: Sequence[str],
    capabilities: Sequence[Capability],
) -> str | None:
    """Why none of the `wanted` providers won, or None if one did."""
    winner = next((each for each in candidates if each.verdict == RaceVerdict.SELECTED), None)
    if not wanted or (winner is not None and winner.provider in wanted):
        return None
    tried = [each for each in candidates if each.provider in wanted]
    if not tried:
        # The host could not build its variant.
        reasons = [f"{left.name}: {left.reason}" for left in manifest.left_out]
        return "; ".join(reasons) or f"the bundle has no variant for {' or '.join(wanted)}"
    # One that ran says more than one that is not installed, and a native runtime is usual.
    tried.sort(
        key=lambda each: (each.verdict == RaceVerdict.UNAVAILABLE, each.runtime != each.provider)
    )
    # A probe's reason comes without the fix, which the candidates themselves have.
    faults = {(each.runtime, each.provider): each.reason for each in capabilities if not each.works}
    why = {
        each.provider: str(faults.get((each.runtime or "", each.provider or "")) or each.reason)
        for each in reversed(tried)
    }
    return "; ".join(f"{name}: {why[name].rstrip('.')}" for name in wanted if name in why)


def _accuracy(timed: Timed) -> float:
    return timed.spec.variant.accuracy.snr_db


def _merit(timed: Timed) -> tuple[float, int, bool]:
    return _accuracy(timed), -timed.spec.threads, timed.spec.backend.forks


def _why_not(timed: Timed, winner: Timed, tied: bool) -> str:
    same = timed.spec.variant is winner.spec.variant
    rival = winner.spec.setting if same else winner.spec.variant.name
    if same and timed.spec.backend != winner.spec.backend and rival.startswith("with"):
        rival = f"on {winner.spec.backend.runtime}"
    if not tied and timed.p50_ms <= winner.p50_ms:
        return f"its quickest call in the first round was too slow to go on against {rival}"
    if tied:
        better = "is more accurate" if _accuracy(winner) > _accuracy(timed) else "is as accurate"
        return f"tied with {winner.spec}, which {better}"
    ratio = timed.p50_ms / winner.p50_ms
    return f"{ratio:.{1 if ratio >= 1.1 else 2}f}x slower than {rival}"


def _candidate(timed: Timed, verdict: str, reason: str | None) -> Candidate:
    return timed.spec.candidate(
        verdict,
        reason,
        p50_ms=float(f"{timed.p50_ms:.4g}"),
        cpu_ms=float(f"{_median(timed.costs):.3g}"),
        snr_db=round(timed.snr_db, 1),
        graph_share=timed.graph_share,
    )


def _median(values: Iterable[float]) -> float:
    """`statistics` would keep `decimal` and `fractions` in the idle agent's memory."""
    ordered = sorted(values)
    return (ordered[(len(ordered) - 1) // 2] + ordered[len(ordered) // 2]) / 2
