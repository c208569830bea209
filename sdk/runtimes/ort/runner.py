"""Runs an open session of ONNX Runtime, whichever provider it is on."""

from __future__ import annotations

from typing import Any

import numpy as np

from sdk.base.text import one_line, suggest
from sdk.errors import EdgeError, InferenceError
from sdk.interface import Tensors, TensorSpec
from sdk.runtimes.runner import NOISE_SWITCH, Runner, RunnerConfig

_DTYPES = {"float": "float32", "double": "float64", "string": "str"}


class OrtRunner(Runner):
    def __init__(self, config: RunnerConfig, session: Any) -> None:
        self._session = session
        held = tuple(map(_spec, session.get_outputs()))
        self.inputs = config.inputs or tuple(map(_spec, session.get_inputs()))
        self.outputs = config.outputs or held
        self.metadata = dict(session.get_modelmeta().custom_metadata_map)
        self._names = [output.name for output in self.outputs]
        known = [output.name for output in held]
        for name in self._names:
            if name not in known:
                raise InferenceError(f"The model has no output {name!r}. {suggest(name, known)}")
        # For an input that is also an output, most versions hand back the caller's own memory.
        self._echoed = [spec.name for spec in self.inputs if spec.name in self._names]
        self._holds_noise = config.holds_noise and any(
            each.name == NOISE_SWITCH for each in session.get_overridable_initializers()
        )

    def run(self, feeds: Tensors) -> Tensors:
        if self._holds_noise:
            feeds = {**feeds, NOISE_SWITCH: np.array(True)}
        try:
            outputs = dict(zip(self._names, self._session.run(self._names, feeds)))
        except Exception as cause:
            raise self._failure(cause) from cause
        for name in self._echoed:
            outputs[name] = outputs[name].copy()
        return outputs

    def close(self) -> None:
        self._session = None  # It maps the weights, and Windows deletes no file that is mapped.

    def _failure(self, cause: Exception) -> EdgeError:
        return InferenceError(f"ONNX Runtime failed to run the model: {one_line(cause)}")


def _spec(tensor: Any) -> TensorSpec:
    dtype = tensor.type[len("tensor(") : -1] if tensor.type.startswith("tensor(") else tensor.type
    shape = tuple(
        "?" if size in (None, "") or (isinstance(size, int) and size < 0) else size
        for size in tensor.shape
    )
    # It gives no dimensions both for a scalar and for an unknown rank, so neither is promised.
    return TensorSpec(tensor.name, _DTYPES.get(dtype, dtype), shape or None)
