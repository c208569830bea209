"""The manifest: all that a device must know about one version of a model.

It holds no time and no path, so the same input gives the same bytes. Their SHA-256 is the version.

One version serves every release of the agent and the sdk. The first release ignores a guard, but
passes over a variant whose name it does not know, so a guarded variant is stored as NAME+guard.
It also looks for files only under `variants`, so the fallbacks are listed there too, and so are
the replay's files, which an old hub would otherwise not pass on.
"""

from __future__ import annotations

from typing import Dict, Final, Optional, Tuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from sdk.base.formats import decode_versioned
from sdk.base.text import format_limit, format_size
from sdk.bundle.baseline import Baseline
from sdk.bundle.blob import Blob
from sdk.bundle.golden import Golden
from sdk.bundle.guard import Guard
from sdk.bundle.reading import Reading
from sdk.errors import BundleError, InputError
from sdk.interface import Interface, Preparation
from sdk.limits import MAX_BUNDLE_FILES, MAX_MANIFEST_BYTES

MANIFEST_FORMAT = 1
_GUARD_MARK = "+guard"
# The stored variant that only lists the replay's files.
REPLAY_FILES = "replay+files"


class Binding(Struct, frozen=True):
    """Where a tensor of the original model is found in a converted file.

    The file's `tensor` equals `original.transpose(axes)`; without `axes` the layout is the same.
    """

    name: str
    tensor: str
    axes: Optional[Tuple[int, ...]] = None
    # The original's batch axis, if the file's tensor holds one row and lacks that axis.
    batch_axis: Optional[int] = None


class Verdict:
    """How a variant fared on the host. Plain strings, so that an older reader accepts a new one."""

    PASSED: Final = "passed"
    INACCURATE: Final = "inaccurate"
    # The samples are too few, or synthetic, to show that it is within the limit.
    UNPROVEN: Final = "unproven"
    # It does not apply to this model, or needs a tool that is missing.
    UNAVAILABLE: Final = "unavailable"
    # It could not be converted or run.
    FAILED: Final = "failed"
    # Commands show this for a variant that is in the bundle. No manifest stores it.
    SHIPPED: Final = "shipped"


class Accuracy(Struct, frozen=True):
    """The host's accuracy check of one variant against the user's original model."""

    # One of "passed", "inaccurate" or "unproven".
    verdict: str
    # The measure that decided: a drop in points, such as "accuracy_drop", or "snr" in dB.
    measure: str
    value: float
    # The paired 95% interval of `value`, or None if there are too few samples to give one.
    interval: Optional[Tuple[float, float]]
    limit: float
    samples: int
    # The signal to noise of the worst float output, whatever the measure. It is always finite.
    snr_db: float
    synthetic: bool = False
    # If the verdict is "unproven", about how many samples would settle it.
    samples_needed: Optional[int] = None
    reason: Optional[str] = None


class Recheck(Struct, frozen=True):
    """The host's check of a variant on another runtime, which has kernels of its own."""

    runtime: str
    # A `Verdict`: passed, inaccurate, unproven or unavailable.
    verdict: str
    reason: Optional[str] = None


class Variant(Struct, frozen=True):
    """The model in one format and precision, which a device may race."""

    name: str
    # "fp32", "fp16", "bf16" or "int8": the lowest that it computes in.
    precision: str
    file: Blob
    accuracy: Accuracy
    # Signal to noise on the whole golden tensors, on the host's worst runtime for this variant.
    golden_snr_db: float
    # External ONNX weights. `file` refers to them by their hash, as a sibling.
    weights: Optional[Blob] = None
    opset: Optional[int] = None
    ir_version: Optional[int] = None
    input_bindings: Tuple[Binding, ...] = ()
    output_bindings: Tuple[Binding, ...] = ()
    # Operators that a compiler mapped to the accelerator, and all operators.
    mapped_operators: Optional[Tuple[int, int]] = None
    notes: Tuple[str, ...] = ()
    rechecks: Tuple[Recheck, ...] = ()
    # Set for a lossy variant. Calls outside its ranges must go to one of its fallbacks.
    guard: Optional[Guard] = None
    # Signal to noise of each part of the replay, on the host's worst runtime for this variant.
    replay_snr_db: Tuple[float, ...] = ()
    # How much lower each may come out by chance, on a runtime that is just as good.
    replay_chance_db: Tuple[float, ...] = ()

    @property
    def blobs(self) -> Tuple[Blob, ...]:
        return (self.file,) if self.weights is None else (self.file, self.weights)

    @property
    def size(self) -> int:
        return sum(blob.size for blob in self.blobs)

    @property
    def mapped_share(self) -> Optional[float]:
        """The share of the operators that a compiler mapped to the accelerator, 0 to 1."""
        mapped = self.mapped_operators
        return mapped[0] / mapped[1] if mapped else None


class LeftOut(Struct, frozen=True):
    """A variant that the host tried or considered, and does not ship."""

    name: str
    # A `Verdict`: inaccurate, unproven, unavailable or failed.
    verdict: str
    reason: str
    size: Optional[int] = None
    accuracy: Optional[Accuracy] = None


class Manifest(Struct, frozen=True, kw_only=True):
    format: int = MANIFEST_FORMAT
    name: str
    target: str
    # Providers that the target is expected to run on, such as "tensorrt".
    accelerators: Tuple[str, ...] = ()
    interface: Interface
    # Only as stored. The first release would resize frames otherwise, so it sees no preparation.
    newer_preparation: Optional[Preparation] = None
    # Hash of the graph's structure without its weights: equal after a mere fine-tune.
    architecture: str
    variants: Tuple[Variant, ...]
    # Float variants that guards name, and that do not race.
    fallbacks: Tuple[Variant, ...] = ()
    # The operator lets agents that have no guard run the guarded variants. Others still guard them.
    allow_unguarded: bool = False
    left_out: Tuple[LeftOut, ...] = ()
    golden: Golden
    # How to compare two sets of its answers. Earlier releases recorded none.
    readings: Tuple[Reading, ...] = ()
    # What the samples were like. None if there were none.
    baseline: Optional[Baseline] = None
    # Why the model needs 64-bit integer arithmetic, which some runtimes cut to 32 bits.
    wide_integers: Optional[str] = None
    # Its files have `NOISE_SWITCH`, and the golden answers are those with the noise held still.
    draws_noise: bool = False
    # What the user should know about the build as a whole.
    notes: Tuple[str, ...] = ()
    metadata: Dict[str, str] = {}
    # The keys of `metadata` that came from --meta. Earlier releases recorded none.
    meta_keys: Optional[Tuple[str, ...]] = None
    tools: Dict[str, str] = {}

    def __post_init__(self) -> None:
        if len(self.blobs) > MAX_BUNDLE_FILES:
            raise ValueError(f"it names more files than the limit of {MAX_BUNDLE_FILES}")

    @property
    def blobs(self) -> Tuple[Blob, ...]:
        """Every file of the bundle, each once."""
        files = [blob for variant in (*self.variants, *self.fallbacks) for blob in variant.blobs]
        return tuple(dict.fromkeys([*self.golden.blobs, *files]))

    def fallbacks_of(self, variant: Variant) -> Tuple[Variant, ...]:
        """Return the variants that the guard of `variant` names, best first."""
        named = variant.guard.fallbacks if variant.guard else ()
        return tuple(map(self.variant, dict.fromkeys(each.variant for each in named)))

    def variant(self, name: str) -> Variant:
        for variant in (*self.variants, *self.fallbacks):
            if variant.name == name:
                return variant
        held = ", ".join(variant.name for variant in self.variants)
        raise BundleError(f"'{self.name}' has no variant '{name}'. Choose one of: {held}.")


def encode_manifest(manifest: Manifest) -> bytes:
    mark = "" if manifest.allow_unguarded else _GUARD_MARK
    racing = (
        replace(each, name=each.name + mark) if each.guard else each for each in manifest.variants
    )
    stored = replace(manifest, variants=(*racing, *manifest.fallbacks, *_replay_files(manifest)))
    preparation = manifest.interface.preparation
    if preparation is not None and (preparation.free or not preparation.antialias):
        without = replace(manifest.interface, preparation=None)
        stored = replace(stored, interface=without, newer_preparation=preparation)
    # msgspec can order only dicts whose keys are text, and the baseline's are class numbers.
    metadata, tools = (dict(sorted(each.items())) for each in (stored.metadata, stored.tools))
    data = msgspec.json.encode(replace(stored, metadata=metadata, tools=tools))
    if len(data) > MAX_MANIFEST_BYTES:
        raise InputError(
            f"The manifest would take {format_size(len(data))}, over the limit of "
            f"{format_limit(MAX_MANIFEST_BYTES)}. Shorten the model's metadata or class names."
        )
    return data


def _replay_files(manifest: Manifest) -> Tuple[Variant, ...]:
    replay = manifest.golden.replay
    if replay is None:
        return ()
    accuracy = Accuracy(Verdict.UNPROVEN, "snr", 0, None, 0, 0, 0)
    return (Variant(REPLAY_FILES, "fp32", replay.answers, accuracy, 0, weights=replay.inputs),)


def decode_manifest(data: bytes) -> Manifest:
    stored = decode_versioned(data, Manifest, MANIFEST_FORMAT, "The manifest", BundleError)
    if stored.newer_preparation is not None:
        interface = replace(stored.interface, preparation=stored.newer_preparation)
        stored = replace(stored, interface=interface, newer_preparation=None)
    only_listed = {REPLAY_FILES, *(each.name for each in stored.fallbacks)}
    racing = (
        replace(each, name=unmarked(each.name)) if each.guard else each
        for each in stored.variants
        if each.name not in only_listed
    )
    return replace(stored, variants=tuple(racing))


def unmarked(stored_name: str) -> str:
    """A variant's own name, from the one that an agent without a guard knows it by."""
    return stored_name.partition(_GUARD_MARK)[0]


def short(version: str) -> str:
    """The eight digits of a version that people see."""
    return version[:8]
