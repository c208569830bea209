"""What the host says about one model's drift: the device's verdict, or why there is none."""

from collections.abc import Collection
from dataclasses import dataclass

from sdk.base.text import format_limit
from sdk.drift.shifts import FEWEST_CALLS, FEWEST_SAMPLES
from sdk.findings import Change, Drift, DriftState
from sdk.limits import MAX_LIVE_SAMPLE_BYTES
from sdk.metrics import Figures
from sdk.protocol.features import DRIFT

# After this many calls, blank inputs are more than a camera that is warming up.
_MANY_CALLS = 50
# An app that samples has handed over a call long before it has made this many.
_UNSAMPLED_CALLS = 1000
_WITHOUT_VERDICT = {
    DriftState.NO_SAMPLES: (
        "built without samples, or by an older edgeship, so there is nothing to compare with. "
        "Deploy it with --samples."
    ),
    DriftState.TOO_FEW_SAMPLES: (
        f"built with fewer than {FEWEST_SAMPLES} different samples, which is too few to compare "
        "with. Deploy it with more."
    ),
    DriftState.OLD_AGENT: "the agent is too old to watch for drift: see docs/how-to/upgrade.md.",
    DriftState.NO_AGENT: (
        "no agent runs on local, so its calls are not sampled. Keep one running with "
        "`edge-agent run`."
    ),
    DriftState.NOT_ACTIVE: "no version is active yet.",
}


@dataclass(frozen=True)
class DriftVerdict:
    # "steady" or "drifted", or why there is no verdict: "too_few_calls", "no_samples",
    # "too_few_samples", "old_agent", "no_agent" or "not_active".
    state: str
    # All of it in plain words.
    text: str
    # How many sampled calls it rests on.
    calls: int = 0
    changes: tuple[Change, ...] = ()

    @property
    def drifted(self) -> bool:
        return self.state == DriftState.DRIFTED


def drift_verdict(
    figures: Figures | None, *, is_active: bool, has_agent: bool, features: Collection[str]
) -> DriftVerdict:
    """`features` are those that the device's agent lists."""
    found = (figures and figures.findings.drift) or Drift(DriftState.TOO_FEW_CALLS)
    state, calls = found.state, figures.calls if figures else 0
    if not is_active:
        state = DriftState.NOT_ACTIVE
    elif not has_agent:
        state = DriftState.NO_AGENT
    elif DRIFT not in features:
        state = DriftState.OLD_AGENT
    if state in _WITHOUT_VERDICT:
        return DriftVerdict(state, _WITHOUT_VERDICT[state])
    if state == DriftState.TOO_FEW_CALLS:
        changes = found.changes if calls >= _MANY_CALLS else ()
        text = f"too few calls yet: {found.calls} of the {FEWEST_CALLS} needed have been sampled."
        if changes:
            text += f" So far, {found.words}."
        elif calls >= _UNSAMPLED_CALLS and not found.calls:
            largest = format_limit(MAX_LIVE_SAMPLE_BYTES)
            text += f" An app with an old sdk samples no call, and none over {largest} is sampled."
        return DriftVerdict(state, text, found.calls, changes)
    steady = f"no drift in the last {found.calls} sampled calls."
    text = steady if state == DriftState.STEADY else f"{found.words or state}."
    return DriftVerdict(state, text, found.calls, found.changes)


def drift_warning(model: str, verdict: DriftVerdict) -> str | None:
    """The line of `edge status` that points to `edge drift`."""
    if not verdict.changes:
        return None
    words = "; ".join(each.text for each in verdict.changes)
    lead = "Recent calls have drifted:" if verdict.drifted else "In the few calls sampled so far,"
    return f"{lead} {words}. See `edge drift {model}`."
