"""What the audit of one variant compares: which outputs, to what limits, against which model."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from agent.live.audit.evidence import OutputLoss
from sdk.bench.candidates import list_candidates
from sdk.bundle.guard import Fallback
from sdk.bundle.manifest import Manifest, Variant
from sdk.bundle.reading import Reading, Rule
from sdk.hardware.capability import Capability
from sdk.store.race_results import Race, RaceVerdict

# For a reading by which the check set no limit, only a gross loss counts. It is the check's floor
# of 10 dB. After an ArgMax or a TopK, a near tie costs as much as a blunder, so that needs more.
_GROSS_POINTS, _GROSS_POINTS_OF_CHOICES = 10.0, 50.0
# No number of calls can prove a loss beyond 0.
_LEAST_POINTS = 0.01


class Replayed(NamedTuple):
    """The result of a batch of calls."""

    # The losses and the sketch of each new input. A sketch is a live input, however coarse.
    losses: list[list[OutputLoss]]
    sketches: list[bytes]
    repeats: int
    # The processor time of the calls, without loading.
    seconds: float
    # The places in the batch of the calls in which an app would see a decision differ.
    changed: Sequence[int] = ()


def audited_readings(manifest: Manifest) -> list[Reading]:
    """Return the readings of the outputs that an app gets."""
    names = {each.name for each in manifest.interface.outputs}
    return [
        each
        for each in manifest.readings or _earlier_readings(manifest)
        if names.issuperset(each.head.outputs if each.head else [each.output])
    ]


def _earlier_readings(manifest: Manifest) -> list[Reading]:
    """An earlier edgeship recorded none, but its check shows whether the model is a classifier.

    Whether the scores have been through a softmax is left to each answer to show.
    """
    measures = {each.accuracy.measure for each in manifest.variants}
    scores = [each for each in manifest.golden.judged if "float" in each.dtype]
    if len(scores) != 1 or measures.isdisjoint(("accuracy_drop", "expected_drop")):
        return []
    return [Reading(scores[0].name, Rule.HIGHEST)]


def limits_of(manifest: Manifest, variant: Variant) -> dict[str, float]:
    """Return the points that each audited output may lose."""
    checked = variant.accuracy
    allowed = 100 / 10 ** (checked.limit / 10) if checked.measure == "snr" else checked.limit

    def limit(reading: Reading) -> float:
        if reading.limit is not None:
            return max(reading.limit, _LEAST_POINTS)
        is_choice = reading.rule in (Rule.DECIDED, Rule.RANKED)
        return max(allowed, _GROSS_POINTS_OF_CHOICES if is_choice else _GROSS_POINTS)

    return {each.output: limit(each) for each in audited_readings(manifest)}


def why_not_audited(manifest: Manifest) -> str | None:
    if manifest.draws_noise:
        return "the model draws random numbers, so no two of its answers agree"
    if audited_readings(manifest):
        return None
    if not manifest.readings:
        return "an earlier edgeship built its bundle. Build and deploy the model again"
    return "its outputs are a selection whose rows cannot be compared"


def is_original(reference: Fallback) -> bool:
    """Whether it has the original's weights, unlike the fallback of an int8 variant."""
    return not reference.variant.endswith("-fallback")


def list_references(
    manifest: Manifest, race: Race, capabilities: Sequence[Capability]
) -> list[Fallback]:
    """Return the float variants that can run on this CPU, best first."""
    assert race.selected is not None
    specs = list_candidates(manifest, capabilities, None, 1).specs
    raced = [each for each in race.usable if each.provider == "cpu"]
    wrong = (RaceVerdict.FAILED, RaceVerdict.INACCURATE)
    failed = {each.key for each in race.candidates if each.verdict in wrong}
    found = [
        *(Fallback(each.variant, str(each.runtime)) for each in raced),
        *(each.as_fallback for each in specs if each.backend.provider == "cpu"),
    ]
    floats = [
        each
        for each in dict.fromkeys(found)
        if manifest.variant(each.variant).precision == "fp32"
        and (each.variant, each.runtime, "cpu") not in failed
        # The fallback of another variant has that one's errors.
        and (is_original(each) or each == race.selected.fallback)
    ]
    # ONNX Runtime loads soonest, and computes on the thread that calls it.
    return sorted(floats, key=lambda each: (not is_original(each), each.runtime != "onnxruntime"))
