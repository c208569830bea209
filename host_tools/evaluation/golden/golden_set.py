"""Builds a bundle's golden inputs, and measures each variant's error on them on the host."""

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

# Golden files may cross a slow link. Only the smallest and largest input may exceed this budget.
_BUDGET_BYTES = 256 * KIB
# The answers are sent again with every fine-tune, so a small model gets fewer.
_SHARE_OF_THE_MODEL, _MIN_BYTES = 0.005, 4 * KIB
_MAX_SAMPLES, _MAX_WHOLE, _MAX_JITTERED = 32, 8, 16
# With fewer inputs than this, how much an error varies from one to the next is not known.
_MIN_INPUTS = 8
# Two equally good runtimes differ by this many standard errors once in 400 times.
_STANDARD_ERRORS = 4
_ADD_FP16_ROUNDING = "host_tools.converters.fp16.rounding:with_fp16_rounding"


class GoldenSet:
    """The golden inputs of one build, and the original's answers to them."""

    def __init__(
        self,
        evaluator: Evaluator,
        interface: Interface,
        original: Original,
        kind: str,
        folder: Path,
        worker: BuildWorker,
    ) -> None:
        self._evaluator, self._judged = evaluator, original.judged
        self._folder, self._worker = folder, worker
        self._recipe, self._feeds, self._expected = (
            self._samples() if kind == "samples" else self._generate(interface)
        )
        most = _MAX_WHOLE if self._recipe else _MAX_SAMPLES
        self._whole = _count_within_budget(self._feeds[:most], self._expected[:most])
        budget = min(max(int(original.size * _SHARE_OF_THE_MODEL), _MIN_BYTES), _BUDGET_BYTES // 2)
        self._answers = subsample(self._expected, evaluator.expected_whole, budget)
        self._allow_for_rounding(original.precision == "int8")

    def measured(self, variant: Variant, configs: Sequence[RunnerConfig]) -> Variant:
        """Add to `variant` its worst error on these runtimes. Raises `Mismatch` or `EdgeError`."""
        is_fp16_file = variant.precision == "fp16" and variant.name not in ARM_FP16_VARIANTS
        if is_fp16_file and configs[0].runtime == "onnxruntime":
            files = Path(configs[0].path), self._folder / f"{variant.name}-rounding.onnx"
            rounding = self._worker.call(_ADD_FP16_ROUNDING, *files)
            configs = [*configs, replace(configs[0], path=str(rounding))]
        runs = [self._evaluator.answers(config, self._feeds) for config in configs]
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
        moved = (jittered(feeds, is_quantized) for feeds in self._feeds[:_MAX_JITTERED])
        feeds = TensorFile.write(self._folder / "jittered", moved)
        if all(np.array_equal(values, self._feeds[0][name]) for name, values in feeds[0].items()):
            return
        # Where a last bit decides a shape or an index, nothing is learnt about rounding.
        with contextlib.suppress(Mismatch, InferenceError):
            answers = self._evaluator.answers(self._evaluator.reference, feeds)
            self._answers = allow_for_rounding(self._answers, answers, is_quantized)

    def _samples(self) -> tuple[None, TensorFile, TensorFile]:
        feeds, expected = self._evaluator.samples.feeds, self._evaluator.expected_whole
        chosen = _pick_samples(feeds, expected)
        return None, feeds.select(chosen), expected.select(chosen)

    def _generate(self, interface: Interface) -> tuple[InputRecipe | None, TensorFile, TensorFile]:
        evaluator, problem = self._evaluator, ""
        for attempt, recipe in enumerate(recipes(evaluator.samples.feeds, interface)):
            feeds = TensorFile.write(self._folder / f"generated-{attempt}", Generated(recipe))
            try:
                expected = evaluator.answers(evaluator.reference, feeds)
            except (InferenceError, ChildError) as cause:
                message = one_line(str(cause).replace(evaluator.reference.path, "the file")).rstrip(
                    "."
                )
                problem = problem or f"fails on them ({message})"
                continue
            if usable := _usable(recipe, expected, evaluator.expected_whole):
                recipe = replace(recipe, seeds=tuple(usable))
                return recipe, feeds.select(usable), expected.select(usable)
            problem = problem or "answers them with NaN or infinity"
        # Synthetic samples are not private, and the model is known to take them.
        if evaluator.samples.synthetic:
            return self._samples()
        raise InputError(
            f"A device checks each variant on generated inputs, and the original model {problem}. "
            "To have it use real samples, which then travel in the bundle, add --golden samples."
        )


def _usable(recipe: InputRecipe, expected: TensorFile, usual: TensorFile) -> list[int]:
    """Return the seeds that the original answers with finite numbers, or [] if too few.

    The smallest and the largest input must be among them.
    """

    def non_finite(answer: Tensors) -> set[str]:
        return {n for n, x in answer.items() if x.dtype.kind == "f" and not np.isfinite(x).all()}

    def is_void(answer: Tensors) -> bool:
        return all(x.dtype.kind == "f" and not np.isfinite(x).any() for x in answer.values())

    faults = [non_finite(answer) for answer in expected]
    # Some outputs have such values by design, as masked scores do.
    excused = set[str]().union(*map(non_finite, usual)) if any(faults) else set()
    usable = [
        seed
        for seed, names in enumerate(faults)
        if not names or (names <= excused and not is_void(expected[seed]))
    ]
    layouts = len(recipe.layouts)
    ends = [next((n for n in usable if n % layouts == end % layouts), None) for end in (0, 1)]
    if None in ends or len(usable) < min(_MIN_INPUTS, len(expected)):
        return []
    return sorted(usable, key=lambda seed: ends.index(seed) if seed in ends else len(ends))


def _pick_samples(feeds: TensorFile, expected: TensorFile) -> list[int]:
    """Choose the golden samples by size alone, so that a fine-tune gets the same ones."""
    evenly = (step * len(feeds) // _MAX_SAMPLES for step in range(_MAX_SAMPLES))
    chosen = list(dict.fromkeys([*spread_by_size(feeds), *evenly]))[:_MAX_SAMPLES]
    return chosen[: _count_within_budget(feeds.select(chosen), expected.select(chosen))]


def _count_within_budget(feeds: TensorFile, expected: TensorFile) -> int:
    """Count the inputs that fit whole in a bundle. The smallest and largest come first."""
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
    """Return each part's margin for chance. It is large where a few inputs make most error."""
    count = errors.shape[1]
    with np.errstate(all="ignore"):
        spread = np.nan_to_num((errors / errors.mean(axis=1, keepdims=True)).std(axis=1))
    if count < _MIN_INPUTS:
        spread = np.maximum(spread, 0.5)
    return np.asarray((_STANDARD_ERRORS * 10 / math.log(10) * spread / math.sqrt(count)).round(1))
