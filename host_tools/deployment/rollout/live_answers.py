"""Reads what canaries have found on live calls, and says what a rollout's verdict rests on."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from host_tools.connection.session.peer import Peer
from host_tools.deployment.rollout.evidence import FEWEST_CALLS, Compared, Evidence
from sdk.findings import UNCHANGED
from sdk.protocol.features import SHADOWS
from sdk.protocol.messages import Entry

_NAMED_DEVICES = 3


@dataclass(frozen=True)
class LiveAnswers:
    # The calls that were replayed on the previous version, and the points of change among them.
    calls: int
    change: float | None
    # What kept canaries from being compared, or the comparison from being conclusive.
    notes: tuple[str, ...]

    def __str__(self) -> str:
        measured = (
            f"Over {self.calls:,} live calls, the canaries changed {self.change or 0:.1f}% of the "
            "previous version's answers."
        )
        return " ".join((measured,) * (self.change is not None) + self.notes)


def compared_on(peer: Peer, wanted: Entry) -> tuple[Compared, ...]:
    """Return a canary's comparisons as of its last hello, without the models that are unchanged."""
    live = peer.hello.figures.get(wanted.model) if peer.hello else None
    if live is None or live.version != wanted.version:
        return ()
    found = ((name, each.findings.previous) for name, each in live.by_model(wanted.model).items())
    return tuple(Compared(name, it) for name, it in found if it and it.not_compared != UNCHANGED)


def summarise(members: Sequence[tuple[Peer, Entry]], limit: float) -> LiveAnswers | None:
    """Return None if no canary has switched to the version."""
    everything: list[Compared] = []
    obstacles: dict[str, list[str]] = defaultdict(list)
    for peer, entry in members:
        wave, report = entry.wave, peer.model(entry.model)
        has_switched = report and report.active and report.active.version == entry.version
        if wave is None or wave.last or wave.stopped or not has_switched:
            continue
        everything += (compared := compared_on(peer, entry))
        reasons = [f"in '{name}', {it.not_compared}." for name, it in compared if it.not_compared]
        if wave.before is None:
            reasons = ["there was no earlier version."]
        elif not peer.has(SHADOWS):
            reasons = ["the agent is too old. Upgrade it with `edge device add NAME`."]
        elif wave.before.version == entry.version:
            reasons = ["it ran this version already."]
        elif any(it.faults and not it.calls for _, it in compared):
            reasons.append("the previous version failed to run beside the new one.")
        for reason in reasons:
            obstacles[reason].append(peer.device.name)
    evidence = Evidence(everything, limit)
    notes = [
        f"Live answers were NOT compared on {_some(it)}: {why}" for why, it in obstacles.items()
    ]
    if any(it.not_compared is None for _, it in everything) and evidence.distinct < FEWEST_CALLS:
        is_proven = evidence.reason_to_stop(is_final=False)
        notes += [
            f"There were too few calls to compare the answers with confidence: {evidence.distinct} "
            f"distinct inputs of the {FEWEST_CALLS} that it takes."
        ] * (not is_proven)
    change = None if evidence.change is None else round(evidence.change, 2)
    return LiveAnswers(evidence.calls, change, tuple(notes)) if everything or notes else None


def _some(names: Sequence[str]) -> str:
    more = len(names[_NAMED_DEVICES:])
    return ", ".join(names[:_NAMED_DEVICES]) + f" and {more:,} more" * bool(more)
