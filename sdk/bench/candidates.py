"""Lists a race's candidates: each variant on each backend that can run it. No I/O.

The agent races them, and a plan tells from them which files a device will fetch.
"""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

from sdk.base.text import one_line
from sdk.bench.probing import backends_to_list
from sdk.bundle.guard import Fallback
from sdk.bundle.manifest import Manifest, Variant, Verdict
from sdk.hardware.capability import Capability
from sdk.hardware.targets import TARGETS
from sdk.runtimes.backends import ACCELERATORS, Backend, backends_for, find_backend
from sdk.store.race_results import Candidate, Race, RaceVerdict

# Rounding an answer to fp16 just once leaves less signal to noise than this.
_BEYOND_FP16_DB = 90.0


class CandidateSpec(NamedTuple):
    variant: Variant
    backend: Backend
    threads: int

    def __str__(self) -> str:
        return f"{self.variant.name} {self.setting}"

    @property
    def setting(self) -> str:
        """Where it runs, in words. The variant's usual runtime on the CPU goes without saying."""
        backend = self.backend
        if not backend.threaded:
            return f"on {backend.provider}"
        threads = f"with {self.threads} thread{'s' * (self.threads > 1)}"
        if backend.provider != "cpu":
            return f"on the {backend.provider} provider {threads}"
        usual = next(iter(backends_for(self.variant.name)), backend)
        return threads if backend == usual else f"on {backend.runtime} {threads}"

    @property
    def as_fallback(self) -> Fallback:
        return Fallback(self.variant.name, self.backend.runtime)

    def candidate(self, verdict: str, reason: object = None, **measured: Any) -> Candidate:
        return Candidate(
            variant=self.variant.name,
            runtime=self.backend.runtime,
            provider=self.backend.provider,
            threads=self.threads,
            verdict=verdict,
            reason=None if reason is None else one_line(reason),
            **measured,
        )

    def stayed_in_fp32(self, snr_db: float) -> bool:
        """Whether its replay is too exact for fp16. A runtime may ignore the request."""
        is_asked = self.variant.name == self.backend.arm_fp16
        return is_asked and self.variant.golden_snr_db < _BEYOND_FP16_DB < snr_db

    def ran_as(self, candidate: Candidate) -> bool:
        mine = (self.variant.name, self.backend.runtime, self.backend.provider, self.threads)
        return mine == (candidate.variant, candidate.runtime, candidate.provider, candidate.threads)


class Candidates(NamedTuple):
    specs: list[CandidateSpec]
    # Those that cannot race, with the reason.
    absent: list[Candidate]
    # An accelerator that would race, but is held by another process for now.
    busy: Capability | None
    # By guarded variant: its fallbacks whose runtime is here, best first.
    fallbacks: Mapping[str, Sequence[CandidateSpec]]

    def needs(self, specs: Sequence[CandidateSpec]) -> list[Variant]:
        """The variants whose files their race takes: their own, then each one's best fallback."""
        own = [spec.variant for spec in specs]
        return [*own, *(self.fallbacks[each.name][0].variant for each in own if each.guard)]

    def reserves(self, target: str) -> list[CandidateSpec]:
        """The candidates that wait until the target's accelerator has failed, if that one races."""
        names = TARGETS[target].reserve if target in TARGETS else ()
        has_accelerator = any(not each.backend.threaded for each in self.specs)
        return [each for each in self.specs if has_accelerator and each.variant.name in names]

    def after_accelerators(self, raced: Sequence[Candidate]) -> Candidates | None:
        """The list for the CPU alone, or None if an accelerator has passed in `raced`."""
        tried = [each for each in raced if each.provider in ACCELERATORS]
        if any(each.p50_ms is not None for each in tried):
            return None
        on_cpu = [each for each in self.specs if each.backend.threaded]
        return self._replace(specs=on_cpu, absent=[*tried, *self.absent])

    def after_retrain(self, last: Race, active: Manifest, new: Manifest) -> Candidates | None:
        """The list with only the winner of `active`'s race, or None if `new` needs a whole race."""
        if (
            (winner := last.selected) is None
            or active.architecture != new.architecture
            or not _variant_names(new) <= _variant_names(active)
            or {RaceVerdict.FAILED, RaceVerdict.INACCURATE} & device_verdicts(last)
            # New weights or samples may have put a demoted variant right.
            or last.demoted
        ):
            return None
        staying = _winner_and_fork_safe(self, last)
        others = [spec for spec in self.specs if spec not in staying]
        reason = f"the graph is unchanged, and {winner.variant} won the last race"
        return self.without(others, reason).preferring(winner.fallback)

    def preferring(self, proven: Fallback | None) -> Candidates:
        """Put `proven` first, so that a fallback which failed here before is not fetched again."""
        return self._replace(
            fallbacks={
                name: sorted(offered, key=lambda each: each.as_fallback != proven)
                for name, offered in self.fallbacks.items()
            }
        )

    def without(self, leaving: Sequence[CandidateSpec], reason: str) -> Candidates:
        return Candidates(
            [spec for spec in self.specs if spec not in leaving],
            [
                *(spec.candidate(RaceVerdict.SKIPPED, reason) for spec in leaving),
                *self.absent,
            ],
            self.busy,
            self.fallbacks,
        )


def list_candidates(
    manifest: Manifest, capabilities: Sequence[Capability], require: str | None, cores: int
) -> Candidates:
    found = {(each.runtime, each.provider): each for each in capabilities}
    expected = {*manifest.accelerators, require}
    specs, absent, busy = [], [], None
    fallbacks: dict[str, list[CandidateSpec]] = {}
    for variant in manifest.variants:
        fallbacks[variant.name], no_fallback = _fallbacks(manifest, variant, found, cores)
        backends = backends_for(variant.name)
        if not backends:
            reason = "this agent does not know the variant. Run `edge device upgrade`"
            absent.append(
                Candidate(variant=variant.name, verdict=RaceVerdict.UNAVAILABLE, reason=reason)
            )
        for backend, capability in backends_to_list(backends, capabilities, expected):
            spec = CandidateSpec(variant, backend, cores)
            if obstacle := backend.why_not_here(variant.name, capability) or _obstacle(
                variant, capability
            ):
                absent.append(spec.candidate(RaceVerdict.UNAVAILABLE, obstacle))
            elif require not in (None, backend.provider):
                absent.append(spec.candidate(RaceVerdict.SKIPPED, f"{require} is required"))
            elif unchecked := _unchecked_verdict(manifest, variant, backend):
                absent.append(spec.candidate(*unchecked))
            elif no_fallback:
                absent.append(spec.candidate(RaceVerdict.UNAVAILABLE, no_fallback))
            else:
                busy = capability if capability.busy else busy
                counts = thread_counts(cores) if backend.threaded else [cores]
                specs += [CandidateSpec(variant, backend, threads) for threads in counts]
    absent += [
        Candidate(variant=left.name, verdict=left.verdict, reason=one_line(left.reason))
        for left in manifest.left_out
    ]
    return Candidates(specs, absent, busy, fallbacks)


def thread_counts(cores: int) -> list[int]:
    """Return the thread counts to try, most first. Small models are often quickest on few."""
    return sorted({n for n in (1, 2, 4, cores // 2, cores) if 1 <= n <= cores}, reverse=True)


def device_verdicts(race: Race) -> set[str]:
    return {candidate.verdict for candidate in race.candidates if candidate.runtime is not None}


def _winner_and_fork_safe(eligible: Candidates, last: Race) -> list[CandidateSpec]:
    """The last winner and, if a forked app could not use it, the best that runs its file."""
    passed = [each for ran in last.passing for each in eligible.specs if each.ran_as(ran)]
    if not passed or last.selected is None or not passed[0].ran_as(last.selected):
        return []
    winner = passed[0]
    if winner.backend.forks or not winner.backend.threaded:
        return [winner]
    same_file = (each for each in passed if each.variant.file == winner.variant.file)
    return [winner, *[each for each in same_file if each.backend.forks][:1]]


def _variant_names(manifest: Manifest) -> set[str]:
    return {variant.name for variant in manifest.variants}


def _fallbacks(
    manifest: Manifest, variant: Variant, found: Mapping[tuple[str, str], Capability], cores: int
) -> tuple[list[CandidateSpec], str | None]:
    """Return the variant's fallbacks that can run here, or the reason why none can."""
    able, why = [], []
    for each in variant.guard.fallbacks if variant.guard else ():
        spare, capability = manifest.variant(each.variant), found.get((each.runtime, "cpu"))
        if capability is None:
            why.append(f"{spare.name}: this agent does not know {each.runtime}")
        elif obstacle := _obstacle(spare, capability):
            why.append(f"{spare.name}: {obstacle}")
        else:
            able.append(CandidateSpec(spare, find_backend(each.runtime, "cpu"), cores))
    if able or variant.guard is None:
        return able, None
    return [], f"it needs a float fallback, and none runs here. {next(iter(why), '')}".strip()


def _obstacle(variant: Variant, capability: Capability) -> str | None:
    if not capability.works:
        reason = (capability.reason or "it does not work here").rstrip(".")
        fix = capability.fix
        return f"{reason}. Fix: {fix}" if fix and fix not in reason else reason
    for what, needed, newest in (
        ("opset", variant.opset, capability.max_opset),
        ("IR version", variant.ir_version, capability.max_ir_version),
    ):
        if needed is not None and newest is not None and needed > newest:
            return (
                f"the model has {what} {needed}, and {capability.runtime} {capability.version} "
                f"loads up to {newest}. Upgrade the runtime, or export with a lower {what}"
            )
    return None


def _unchecked_verdict(
    manifest: Manifest, variant: Variant, backend: Backend
) -> tuple[str, str] | None:
    """A verdict and its reason, if the backend would compute otherwise than the host checked."""
    if variant.name == "onnx-fp32" and not backend.float64:
        for spec in (*manifest.interface.inputs, *manifest.interface.outputs):
            if spec.dtype == "float64":
                return (
                    RaceVerdict.UNAVAILABLE,
                    f"'{spec.name}' is float64, which it would round to fp32",
                )
    if reason := backend.why_inexact(manifest.wide_integers):
        return RaceVerdict.UNAVAILABLE, reason
    if manifest.draws_noise and not backend.noise:
        return (
            RaceVerdict.UNAVAILABLE,
            "the model draws random numbers, which cannot be checked there",
        )
    ends_in_selection = not set(manifest.interface.outputs) <= set(manifest.golden.judged)
    if variant.precision == "fp16" and backend.spreads_fp16 and ends_in_selection:
        return RaceVerdict.UNAVAILABLE, "it may run the final ArgMax, TopK or NMS in fp16 too"
    runtime = backend.int8_kernels
    if runtime is None or variant.precision != "int8":
        return None
    recheck = next((each for each in variant.rechecks if each.runtime == runtime), None)
    if recheck is None:
        return (
            RaceVerdict.UNPROVEN,
            f"the host did not check it on {runtime}. Install that there too",
        )
    # `--variant` admits one that is unproven.
    if recheck.verdict in (Verdict.PASSED, variant.accuracy.verdict):
        return None
    return recheck.verdict, f"on the host's {runtime}, {recheck.reason}"
