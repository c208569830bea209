"""Describes the candidates of a race, in the same words for every command."""

from sdk.runtimes.backends import USUAL_RUNTIMES, backends_for
from sdk.store.race_results import Candidate, RaceVerdict

# The race may call a smaller difference a tie, and its reason then says what decided.
_CLEARLY_SLOWER = 1.05


def unusual_runtime(candidate: Candidate) -> str | None:
    """Return the runtime's name, unless the variant or the provider implies it."""
    is_implied = candidate.runtime in (*USUAL_RUNTIMES, candidate.provider)
    return None if is_implied else candidate.runtime


def describe_winner(candidate: Candidate) -> str:
    winner, runtime = f"{candidate.variant} on {candidate.provider}", unusual_runtime(candidate)
    return f"{winner} with {runtime}" if runtime else winner


def describe_placement(candidate: Candidate) -> str:
    if candidate.provider is None:
        return ""
    if candidate.provider == "cpu":
        return f"{unusual_runtime(candidate) or ''} cpu".strip()
    is_only_backend = len(backends_for(candidate.variant)) == 1
    native = candidate.runtime == candidate.provider or is_only_backend
    name = candidate.provider if native else f"{candidate.provider} in {candidate.runtime}"
    if candidate.graph_share is None:
        return name
    return f"{name}, {candidate.graph_share:.0%} of the graph"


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
