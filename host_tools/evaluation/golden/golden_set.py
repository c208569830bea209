"""The golden inputs that a bundle carries for the device's check, and the host's error on them."""

import contextlib
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from host_tools.base.worker import BuildWorker
from host_tools.evaluation.evaluator import Evaluator
from host_tools.evaluation.golden.answers import allow_for_rounding, jittered, subsample
from host_tools.evaluation.golden.recipes import recipes, spread_by_size
from host_tools.models.original import Original
from sdk.accuracy.noise import Mismatch
from sdk.accuracy.replay.generated import Generated, InputRecipe
from sdk.accuracy.replay.golden import worst_snr
from sdk.accuracy.replay.verdict import snr_db
from sdk.base.text import format_limit, format_size, one_line
from sdk.bundle.blob import Blob
from sdk.bundle.blob_directory import BlobDirectory
from sdk.bundle.golden import Golden, Replay
from sdk.bundle.manifest import Variant
from sdk.bundle.tensor_file import TensorFile
from sdk.errors import ChildError, InferenceError, InputError
from sdk.interface import Array, Interface, Tensors
from sdk.limits import KIB, MAX_GOLDEN_BYTES
from sdk.runtimes.backends import ARM_FP16_VARIANTS
from sdk.runtimes.runner import RunnerConfig

# Golden files cross a poor link. Of whole tensors, only the smallest and largest may go beyond it.
_BUDGET_BYTES = 256 * KIB
# The answers cross it again with every fine-tune, so a small model gets fewer.
_SHARE_OF_THE_MODEL, _LEAST_BYTES = 0.005, 4 * KIB
_MOST_SAMPLES, _MOST_WHOLE, _MOST_JITTERED = 32, 8, 16
# With fewer inputs than this, how much an error varies from one to the next is not known.
_FEWEST_INPUTS = 8
# The figures of two equally good runtimes lie this many standard errors apart once in 400 times.
_STANDARD_ERRORS = 4
_ADD_FP16_ROUNDING = "host_tools.converters.fp16.rounding:with_fp16_rounding"


class GoldenSet:
    """The golden inputs of one build, and the original's answers to them."""

    def __init__(
        self,
        judge: Evaluator,
        interface: Interface,
        original: Original,
        kind: str,
        folder: Path,
        worker: BuildWorker,
    ) -> None:
        self._judge, self._judged = judge, original.judged
        self._folder, self._worker = folder, worker
        self._recipe, self._feeds, self._expected = (
            self._samples() if kind == "samples" else self._generate(interface)
        )
        most = _MOST_WHOLE if self._recipe else _MOST_SAMPLES
        self._whole = _count_within_budget(self._feeds[:most], self._expected[:most])
        budget = min(
            max(int(original.size * _SHARE_OF_THE_MODEL), _LEAST_BYTES), _BUDGET_BYTES // 2
        )
        self._answers = subsample(self._expected, judge.expected, budget)
        self._allow_for_rounding(original.precision == "int8")

    def measured(self, variant: Variant, launches: Sequence[RunnerConfig]) -> Variant:
        """With its error on the worst of these runtimes. Raises `Mismatch` or `EdgeError`."""
        is_fp16_file = variant.precision == "fp16" and variant.name not in ARM_FP16_VARIANTS
        if is_fp16_file and launches[0].runtime == "onnxruntime":
            files = Path(launches[0].path), self._folder / f"{variant.name}-rounding.onnx"
            rounding = self._worker.call(_ADD_FP16_ROUNDING, *files)
            launches = [*launches, replace(launches[0], path=str(rounding))]
        runs = [self._judge.answers(launch, self._feeds) for launch in launches]
        errors = [self._answers.errors(run) for run in runs]
        whole = self._expected[: self._whole]
        return replace(
            variant,
            golden_snr_db=min(worst_snr(whole, run[: self._whole])[0] for run in runs),
            replay_snr_db=tuple(np.min([snr_db(each) for each in errors], axis=0).tolist()),
            replay_chance_db=tuple(np.max([_chance_db(each) for each in errors], axis=0).tolist()),
        )

    def store(self, blobs: BlobDirectory) -> Golden:
        path = blobs.folder / "golden"

        def whole(tensors: TensorFile) -> Blob:
            return blobs.stage(TensorFile.write(path, tensors[: self._whole]).path)

        inputs, outputs = whole(self._feeds), whole(self._expected)
        replayed = inputs
        if self._recipe is not None:
            path.write_bytes(msgspec.json.encode(self._recipe))
            replayed = blobs.stage(path)
        self._answers.write(path)
        return Golden(inputs, outputs, self._judged, Replay(replayed, blobs.stage(path)))

    def _allow_for_rounding(self, is_quantized: bool) -> None:
        moved = (jittered(feeds, is_quantized) for feeds in self._feeds[:_MOST_JITTERED])
        feeds = TensorFile.write(self._folder / "jittered", moved)
        if all(np.array_equal(values, self._feeds[0][name]) for name, values in feeds[0].items()):
            return
        # Where a last bit decides a shape or an index, nothing is learnt about rounding.
        with contextlib.suppress(Mismatch, InferenceError):
            answers = self._judge.answers(self._judge.reference, feeds)
            self._answers = allow_for_rounding(self._answers, answers, is_quantized)

    def _samples(self) -> tuple[None, TensorFile, TensorFile]:
        feeds, expected = self._judge.samples.feeds, self._judge.expected
        chosen = _pick_samples(feeds, expected)
        return None, feeds.select(chosen), expected.select(chosen)

    def _generate(self, interface: Interface) -> tuple[InputRecipe | None, TensorFile, TensorFile]:
        judge, trouble = self._judge, ""
        for attempt, recipe in enumerate(recipes(judge.samples.feeds, interface)):
            feeds = TensorFile.write(self._folder / f"generated-{attempt}", Generated(recipe))
            try:
                expected = judge.answers(judge.reference, feeds)
            except (InferenceError, ChildError) as cause:
                said = one_line(str(cause).replace(judge.reference.path, "the file")).rstrip(".")
                trouble = trouble or f"fails on them ({said})"
                continue
            if usable := _usable(recipe, expected, judge.expected):
                recipe = replace(recipe, seeds=tuple(usable))
                return recipe, feeds.select(usable), expected.select(usable)
            trouble = trouble or "answers them with NaN or infinity"
        if judge.samples.synthetic:  # They are made up too, and the model is known to take them.
            return self._samples()
        raise InputError(
            f"A device checks each variant on generated inputs, and the original model {trouble}. "
            "To have it use real samples, which then travel in the bundle, add --golden samples."
        )


def _usable(recipe: InputRecipe, expected: TensorFile, usual: TensorFile) -> list[int]:
    """The inputs that the original answers with numbers, or none if they leave a size out."""

    def unsound(answer: Tensors) -> set[str]:
        return {n for n, x in answer.items() if x.dtype.kind == "f" and not np.isfinite(x).all()}

    def is_void(answer: Tensors) -> bool:
        return all(x.dtype.kind == "f" and not np.isfinite(x).any() for x in answer.values())

    faults = [unsound(answer) for answer in expected]
    # Some outputs have such values by design, as masked scores do.
    excused = set[str]().union(*map(unsound, usual)) if any(faults) else set()
    usable = [
        seed
        for seed, names in enumerate(faults)
        if not names or (names <= excused and not is_void(expected[seed]))
    ]
    layouts = len(recipe.layouts)
    ends = [next((n for n in usable if n % layouts == end % layouts), None) for end in (0, 1)]
    if None in ends or len(usable) < min(_FEWEST_INPUTS, len(expected)):
        return []
    return sorted(usable, key=lambda seed: ends.index(seed) if seed in ends else len(ends))


def _pick_samples(feeds: TensorFile, expected: TensorFile) -> list[int]:
    """Their indices. They depend on sizes alone, so a fine-tune gets the same ones."""
    evenly = (step * len(feeds) // _MOST_SAMPLES for step in range(_MOST_SAMPLES))
    chosen = list(dict.fromkeys([*spread_by_size(feeds), *evenly]))[:_MOST_SAMPLES]
    return chosen[: _count_within_budget(feeds.select(chosen), expected.select(chosen))]


def _count_within_budget(feeds: TensorFile, expected: TensorFile) -> int:
    """How many of the first go whole into a bundle. Those are the smallest and the largest."""
    sizes = [_size(feed.values()) for feed in feeds[:2]]
    needed = len(set(sizes))
    costs = np.cumsum(
        [
            _size([*feed.values(), *answer.values()])
            for feed, answer in zip(feeds, expected, strict=True)
        ]
    )
    if costs[needed - 1] > MAX_GOLDEN_BYTES:
        raise InputError(
            f"The smallest and largest sample take {format_size(costs[needed - 1])} with their "
            f"answers, and a bundle holds {format_limit(MAX_GOLDEN_BYTES)} of them. "
            "Give smaller samples."
        )
    return max(needed, int((costs <= _BUDGET_BYTES).sum()))


def _size(arrays: Iterable[Array]) -> int:
    return sum(values.nbytes for values in arrays)


def _chance_db(errors: Array) -> Array:
    """For each part. It is large where a few inputs make most of the error."""
    count = errors.shape[1]
    with np.errstate(all="ignore"):
        spread = np.nan_to_num((errors / errors.mean(axis=1, keepdims=True)).std(axis=1))
    if count < _FEWEST_INPUTS:
        spread = np.maximum(spread, 0.5)
    return np.asarray((_STANDARD_ERRORS * 10 / math.log(10) * spread / math.sqrt(count)).round(1))
