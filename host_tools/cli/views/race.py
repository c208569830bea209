"""Words for a race's candidates."""

from sdk.runtimes.backends import USUAL_RUNTIMES, backends_for
from sdk.store.race_results import Candidate


def unusual_runtime(candidate: Candidate) -> str | None:
    """The runtime's name, unless the variant or the provider implies it."""
    is_implied = candidate.runtime in (*USUAL_RUNTIMES, candidate.provider)
    return None if is_implied else candidate.runtime


def describe_winner(candidate: Candidate) -> str:
    winner, runtime = f"{candidate.variant} on {candidate.provider}", unusual_runtime(candidate)
    return f"{winner} with {runtime}" if runtime else winner


def describe_placement(candidate: Candidate) -> str:
    if candidate.provider is None:
        return ""
    if candidate.provider == "cpu":
        place = f"{unusual_runtime(candidate) or ''} cpu".strip()
        return f"{place} x{candidate.threads}" if candidate.p50_ms else place
    is_only_backend = len(backends_for(candidate.variant)) == 1
    native = candidate.runtime == candidate.provider or is_only_backend
    name = candidate.provider if native else f"{candidate.provider} in {candidate.runtime}"
    if candidate.graph_share is None:
        return name
    return f"{name}, {candidate.graph_share:.0%} of the graph"


def describe_size(candidate: Candidate) -> str:
    """To follow a latency. The first release's agent does not report it."""
    return f" for {candidate.timed_on}" if candidate.timed_on else ""


def describe_latency(milliseconds: float | None) -> str:
    if milliseconds is None:
        return ""
    return f"{milliseconds:.3g} ms" if milliseconds < 1000 else f"{milliseconds:.0f} ms"
