"""ONNX Runtime's CUDA and TensorRT providers."""

from __future__ import annotations

from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, Dict, Optional

import msgspec

from sdk.base.formats import decode_versioned
from sdk.base.process import report_progress
from sdk.errors import BusyError, EdgeError, InferenceError, UnavailableError
from sdk.hardware.board import read_board
from sdk.interface import Tensors
from sdk.limits import GIB
from sdk.runtimes.compile_cache import model_key, prepare_folder, shapes_key, write_receipt
from sdk.runtimes.forking import leak
from sdk.runtimes.ort.graph_share import measure_share
from sdk.runtimes.ort.probe import check_provider
from sdk.runtimes.ort.runner import OrtRunner
from sdk.runtimes.ort.session import Chain, open_session, release, require_provider, session_options
from sdk.runtimes.runner import Runner, RunnerConfig, check_32_bits
from sdk.runtimes.tensorrt import cache, cuda, tf32
from sdk.runtimes.tensorrt.build import workspace_bytes
from sdk.runtimes.tensorrt.profiles import Profile, plan_profiles

RECEIPT_FORMAT = 1
_RECEIPT = "built.json"


class _Receipt(msgspec.Struct):
    """Records a finished build. Without it, the provider would silently build in any app."""

    profile: Profile
    sizes: Dict[str, int]
    format: int = RECEIPT_FORMAT
    # Whether the build was free to use TF32.
    tf32: bool = True


class GpuRunner(OrtRunner):
    def __init__(self, ort: Any, config: RunnerConfig, chain: Chain, profile: Profile) -> None:
        self._ort, self._config, self._chain, self._profile = ort, config, chain, profile
        try:
            options = session_options(ort, config.threads, config.settings, config.provider)
            session = open_session(ort, config.path, options, chain)
        except Exception as cause:
            error = cuda.failure(f"ONNX Runtime cannot load the model on {config.provider}", cause)
            if not isinstance(error, BusyError):
                check_provider(ort, config.provider)  # The fault may not be the model's.
            raise error from cause
        super().__init__(config, session)

    def run(self, feeds: Tensors) -> Tensors:
        cuda.claim.make()
        for name, span in self._profile.items():
            span.check(name, feeds[name].shape)
        if self._config.provider == "tensorrt":
            for name, array in feeds.items():
                check_32_bits(name, array, "the tensorrt provider")
        return super().run(feeds)

    def graph_share(self, feeds: Tensors) -> Optional[float]:
        return measure_share(self._ort, self._config, self._chain, feeds)

    def close(self) -> None:
        if cuda.claim.inherited:
            leak(self._session)
        super().close()

    def _failure(self, cause: Exception) -> EdgeError:
        return cuda.failure("ONNX Runtime failed to run the model", cause)


def open_gpu_runner(ort: Any, config: RunnerConfig) -> Runner:
    require_provider(ort, config.provider)
    cuda.claim.make()
    if config.provider == "tensorrt" or "use_tf32" not in _cuda_options(ort):
        tf32.forbid()
    if config.provider == "cuda":
        return GpuRunner(ort, config, [("cuda", _cuda_options(ort))], {})
    try:
        return _open_tensorrt(ort, config)
    except OSError as cause:
        raise InferenceError(f"ONNX Runtime cannot load the model: {cause}.") from cause


def _open_tensorrt(ort: Any, config: RunnerConfig) -> Runner:
    folder = None
    if config.cache is not None:
        # The provider puts the GPU's kind in its file names, and fails on another TensorRT's.
        key = f"{ort.__version__}-{model_key(config)}-{shapes_key(config)}"
        folder = Path(config.cache) / f"onnxruntime-{key}"
        receipt = _intact_receipt(folder)
        # An app cannot replace an engine with TF32, so it uses that until the agent has.
        if receipt is not None and not (receipt.tf32 and config.may_compile):
            chain = _chain(ort, config, receipt.profile, folder)
            with suppress(InferenceError), tf32.users_setting() if receipt.tf32 else nullcontext():
                return GpuRunner(ort, config, chain, receipt.profile)
    if not config.may_compile:
        raise cache.not_built(f"ONNX Runtime {ort.__version__} and this TensorRT")
    declared = {
        spec.name: tuple(size if isinstance(size, int) else -1 for size in spec.shape or ())
        for spec in config.inputs
    }
    *roomy, exact = plan_profiles(declared, config.example_shapes)
    for name in exact:
        if ":" in name or "," in name:  # Its options are "name:shape,name:shape", with no escapes.
            raise UnavailableError(
                f"ONNX Runtime's TensorRT provider cannot be told the sizes of input {name!r}. "
                "Rename it with `edge edit --rename`, or fix its sizes with --shape."
            )
    for profile in roomy:
        with suppress(InferenceError, BusyError):
            return _build(ort, config, profile, folder)
    return _build(ort, config, exact, folder)


def _build(ort: Any, config: RunnerConfig, profile: Profile, folder: Path | None) -> Runner:
    if folder is not None:
        prepare_folder(folder)
        for path in folder.iterdir():
            if path.suffix != ".timing":
                path.unlink()
    report_progress(f"building the {config.precision} TensorRT engine in ONNX Runtime")
    runner = GpuRunner(ort, config, _chain(ort, config, profile, folder), profile)
    if folder is not None:
        # It also builds again when an engine's profile file is lost.
        built = (*folder.glob("*.engine"), *folder.glob("*.profile"))
        sizes = {path.name: path.stat().st_size for path in built}
        write_receipt(folder / _RECEIPT, _Receipt(profile, sizes, tf32=False))
    return runner


def _intact_receipt(folder: Path) -> _Receipt | None:
    with suppress(OSError, EdgeError):
        data = (folder / _RECEIPT).read_bytes()
        receipt = decode_versioned(data, _Receipt, RECEIPT_FORMAT, "The engine's receipt")
        if all((folder / name).stat().st_size == size for name, size in receipt.sizes.items()):
            return receipt
    return None


def _chain(ort: Any, config: RunnerConfig, profile: Profile, folder: Path | None) -> Chain:
    options = {"trt_max_workspace_size": str(workspace_bytes(read_board().memory_bytes or 4 * GIB))}
    if config.precision != "fp32":
        options[f"trt_{config.precision}_enable"] = "True"
    if folder is not None:
        options["trt_engine_cache_enable"] = options["trt_timing_cache_enable"] = "True"
        options["trt_engine_cache_path"] = str(folder)
    # Without a profile, each new shape would start a build in the middle of a call.
    for index, bound in enumerate(("min", "opt", "max") if profile else ()):
        options[f"trt_profile_{bound}_shapes"] = ",".join(
            f"{name}:{'x'.join(map(str, span[index]))}" for name, span in profile.items()
        )
    return [("tensorrt", options), ("cuda", _cuda_options(ort))]


def _cuda_options(ort: Any) -> dict[str, str]:
    # By default the arena doubles, in memory that a Jetson shares with everything else.
    options = {"arena_extend_strategy": "kSameAsRequested"}
    if release(ort.__version__) >= (1, 18):
        options["use_tf32"] = "0"  # On by default, and only as exact as fp16.
    return options
