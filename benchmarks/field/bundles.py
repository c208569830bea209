"""Each case's bundles. They are built once, and signed anew for each measurement's fleet."""

import bisect
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from msgspec.structs import replace
from onnx import numpy_helper

import host_tools
from benchmarks.field.cases import Case
from benchmarks.models import retrained
from benchmarks.models.cache import cached
from benchmarks.models.studies import STUDIES
from benchmarks.scratch import scratch_home
from host_tools.fleet.home import Fleet
from sdk.accuracy.agreement import Tally, measure_agreement
from sdk.bundle.archive import open_bundle, write_bundle
from sdk.bundle.blob import Blob
from sdk.bundle.blob_directory import BlobDirectory
from sdk.bundle.manifest import Manifest, encode_manifest
from sdk.bundle.seal import Seal
from sdk.interface import Tensors
from sdk.processing.images import prepare_image

NAME = "model"
DEGRADED_POINTS = 10
_TRIED_PICTURES = np.s_[:200]
_FACTORS = [2 ** (step / 32) for step in range(256)]
_UNCHECKED_DB = -100.0

_Edit = Callable[[Manifest, BlobDirectory], Manifest]


def bundle(case: Case, kind: str) -> Path:
    """`kind` is "default", "lossy", "degraded", "next", or one of the case's faults."""

    def make(folder: Path) -> None:
        path = folder / "model.edge"
        with scratch_home() as scratch:
            if kind == "lossy":
                _rewrite(bundle(case, "default"), path, _only_lossy)
            elif kind == "degraded":
                _rewrite(bundle(case, "lossy"), path, lambda *held: _degraded(case, *held))
            else:
                _build(case, kind, path, scratch)

    return cached(f"field-{case.name}-{kind}", make) / "model.edge"


def signed(case: Case, kind: str, folder: Path) -> Path:
    """A copy of the bundle that the fleet in `EDGE_HOME` trusts."""
    return _rewrite(bundle(case, kind), folder / f"{kind}.edge", lambda manifest, _: manifest)


def manifest_of(case: Case, kind: str) -> Manifest:
    with open_bundle(bundle(case, kind)) as opened:
        return opened.manifest


def file_of(case: Case, kind: str = "default", variant: str = "onnx-fp32") -> bytes:
    with open_bundle(bundle(case, kind)) as opened, tempfile.TemporaryDirectory() as folder:
        return opened.extract(opened.manifest.variant(variant).file, Path(folder)).read_bytes()


def prepared(case: Case, part: slice = np.s_[:]) -> list[Tensors]:
    """The case's live pictures, as calls."""
    how = manifest_of(case, "default").interface.preparation
    assert how is not None
    return [{how.input: prepare_image(np.asarray(each), how)} for each in case.pictures[part]]


def answers(model: bytes, calls: list[Tensors]) -> list[Tensors]:
    """By plain ONNX Runtime, on one thread."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    names = [each.name for each in session.get_outputs()]
    return [dict(zip(names, session.run(names, feeds), strict=True)) for feeds in calls]


def loss(manifest: Manifest, expected: list[Tensors], actual: list[Tensors]) -> Tally:
    """Of the output that loses most, by the accuracy check's measure."""
    totals = (each.total for each in measure_agreement(manifest.readings, expected, actual))
    return max(totals, key=lambda each: each.loss)


def _build(case: Case, kind: str, path: Path, scratch: Path) -> None:
    study = STUDIES[case.name]()
    model, options = study.path, dict(study.options)
    if kind != "default":
        model, options["variants"] = case.fine_tuned() if case.fine_tuned else model, ["onnx-fp32"]
    if kind in case.faults:
        model = getattr(retrained, kind)(model, scratch / "broken.onnx")
        del options["samples"]  # Only live calls can tell, then.
    host_tools.build(model, path, name=NAME, **options)


def _rewrite(source: Path, path: Path, edit: _Edit) -> Path:
    fleet = Fleet.open()
    with open_bundle(source) as opened, tempfile.TemporaryDirectory() as folder:
        for blob in opened.release.contents:
            opened.extract(blob, Path(folder))
        data = encode_manifest(edit(opened.manifest, BlobDirectory(Path(folder))))
        version = Blob.of_bytes(data).sha256
        seal = Seal.of(version, fleet.id, fleet.deploy_key(), fleet.trust.chain)
        write_bundle(path, data, seal, Path(folder))
    return path


def _only_lossy(manifest: Manifest, _: BlobDirectory) -> Manifest:
    """As `--variant` would leave it. On some processors float wins, and nothing is audited."""
    int8 = next(each for each in manifest.variants if each.name in ("onnx-int8", "onnx-mixed"))
    return replace(manifest, variants=(int8,), fallbacks=manifest.fallbacks_of(int8))


def _degraded(case: Case, manifest: Manifest, blobs: BlobDirectory) -> Manifest:
    """Widen the int8 ranges until it loses `DEGRADED_POINTS`, and let it past the check and race.

    It keeps the sound file's verdict, limit and guard, and the race is told to expect any error.
    """
    (sound,), calls = manifest.variants, prepared(case, _TRIED_PICTURES)
    expected = answers(file_of(case), calls)

    def widened(factor: float) -> bytes:
        return _widened(onnx.load(blobs.path(sound.file), "protobuf"), factor)

    def is_degraded(factor: float) -> bool:
        lost = loss(manifest, expected, answers(widened(factor), calls)).loss
        return 100 * lost >= DEGRADED_POINTS

    factor = _FACTORS[bisect.bisect_left(_FACTORS, True, key=is_degraded)]
    unchecked = (_UNCHECKED_DB,) * len(sound.replay_snr_db)
    file = blobs.write(widened(factor))
    variant = replace(sound, file=file, golden_snr_db=_UNCHECKED_DB, replay_snr_db=unchecked)
    return replace(manifest, variants=(variant,), metadata={"widened": f"{factor:.1f}"})


def _widened(model: onnx.ModelProto, factor: float) -> bytes:
    """As after a calibration on outliers: each activation's steps are `factor` times as coarse."""
    stored, factors = {each.name: each for each in model.graph.initializer}, {}
    for node in model.graph.node:
        source = stored.get(node.input[0]) if node.op_type == "DequantizeLinear" else None
        if node.op_type == "QuantizeLinear":
            factors[node.input[1]] = factor
        elif source is not None and source.data_type == onnx.TensorProto.INT32:
            factors |= {source.name: 1 / factor, node.input[1]: factor}  # A bias follows its input.
    for name, times in factors.items():
        values = numpy_helper.to_array(stored[name])
        stored[name].CopyFrom(numpy_helper.from_array((values * times).astype(values.dtype), name))
    return model.SerializeToString()
