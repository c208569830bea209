"""Describes the candidates of a race, in the same words for every command."""

from sdk.store.race_results import Candidate, RaceVerdict, unusual_runtime

# The race may call a smaller difference a tie, and its reason then says what decided.
_CLEARLY_SLOWER = 1.05


def describe_winner(candidate: Candidate) -> str:
    winner, runtime = f"{candidate.variant} on {candidate.provider}", unusual_runtime(candidate)
    return f"{winner} with {runtime}" if runtime else winner


def describe_threads(candidate: Candidate) -> str:
    return str(candidate.threads) if candidate.provider == "cpu" and candidate.p50_ms else ""


def describe_lag(candidate: Candidate, winner: Candidate | None) -> str | None:
    """Say how much slower than the winner a candidate is, if that is why it lost."""
    if candidate.verdict != RaceVerdict.SLOWER or not (
        candidate.p50_ms and winner and winner.p50_ms
    ):
        return None
    ratio = candidate.p50_ms / winner.p50_ms
    return f"{ratio:.{1 if ratio >= 1.1 else 2}f}x slower" if ratio >= _CLEARLY_SLOWER else None


def describe_size(candidate: Candidate) -> str:
    """Name the inputs that a latency is for. The first release's agent does not report them."""
    return f" for {candidate.timed_on}" if candidate.timed_on else ""


def describe_latency(milliseconds: float | None) -> str:
    if milliseconds is None:
        return ""
    return f"{milliseconds:.3g} ms" if milliseconds < 1000 else f"{milliseconds:.0f} ms"
