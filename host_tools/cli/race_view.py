"""Words for a race's candidates."""

from sdk.race_results import Candidate


def describe_winner(candidate: Candidate) -> str:
    runtime = " with openvino" * (candidate.runtime == "openvino")
    return f"{candidate.variant} on {candidate.provider}{runtime}"


def describe_placement(candidate: Candidate) -> str:
    if candidate.provider is None:
        return ""
    if candidate.provider == "cpu":
        place = "openvino cpu" if candidate.runtime == "openvino" else "cpu"
        return f"{place} x{candidate.threads}" if candidate.p50_ms else place
    native = candidate.runtime in (candidate.provider, "litert")
    name = candidate.provider if native else f"{candidate.provider} in {candidate.runtime}"
    if candidate.graph_share is None:
        return name
    return f"{name}, {candidate.graph_share:.0%} of the graph"


def describe_latency(milliseconds: float | None) -> str:
    if milliseconds is None:
        return ""
    return f"{milliseconds:.3g} ms" if milliseconds < 1000 else f"{milliseconds:.0f} ms"
