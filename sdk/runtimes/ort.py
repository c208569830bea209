"""ONNX Runtime."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from sdk.errors import InferenceError, UnavailableError
from sdk.interface import Tensors, TensorSpec
from sdk.runtimes.base import Capability, Launch, Runner

_PROVIDERS = {"cpu": "CPUExecutionProvider"}
_DTYPES = {"float": "float32", "double": "float64", "string": "str"}
_INSTALL = "pip install 'onnxruntime!=1.21.0'"


class OrtRunner(Runner):
    def __init__(self, launch: Launch) -> None:
        ort = _import_runtime()
        if launch.provider not in _PROVIDERS:
            raise UnavailableError(f"ONNX Runtime has no {launch.provider} provider here.")
        options = ort.SessionOptions()
        options.intra_op_num_threads = launch.threads
        options.log_severity_level = 4
        try:
            self._session = ort.InferenceSession(
                launch.path, options, providers=[_PROVIDERS[launch.provider]]
            )
        except Exception as cause:
            raise InferenceError(f"ONNX Runtime cannot load the model: {cause}") from cause
        self._session.disable_fallback()
        self.inputs = launch.inputs or tuple(map(_spec, self._session.get_inputs()))
        self.outputs = launch.outputs or tuple(map(_spec, self._session.get_outputs()))
        self._names = [output.name for output in self.outputs]

    def run(self, feeds: Tensors) -> Tensors:
        try:
            return dict(zip(self._names, self._session.run(self._names, feeds)))
        except Exception as cause:
            raise InferenceError(f"ONNX Runtime failed to run the model: {cause}") from cause


def open_runner(launch: Launch) -> Runner:
    return OrtRunner(launch)


def probe(provider: str) -> Capability:
    try:
        ort = _import_runtime()
    except UnavailableError as error:
        return Capability("onnxruntime", provider, False, reason=str(error), fix=_INSTALL)
    if provider not in _PROVIDERS:
        return Capability("onnxruntime", provider, False, reason=f"no {provider} provider")
    return Capability("onnxruntime", provider, True, version=ort.__version__)


def _import_runtime() -> ModuleType:
    try:
        import onnxruntime
    except ImportError as cause:
        raise UnavailableError(f"ONNX Runtime is not installed. Run: {_INSTALL}") from cause
    runtime: ModuleType = onnxruntime
    return runtime


def _spec(tensor: Any) -> TensorSpec:
    dtype = tensor.type[len("tensor(") : -1]
    shape = tuple("?" if size is None else size for size in tensor.shape)
    return TensorSpec(tensor.name, _DTYPES.get(dtype, dtype), shape)
