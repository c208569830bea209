"""Loads and runs a graph for the checks, exactly as it is written and without optimization."""

import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from host_tools.graph.cutting import cut, divide, region_between
from host_tools.graph.files.saving import serialize
from host_tools.graph.maps import zipped_scores
from host_tools.graph.walking import names_of
from host_tools.graph.weights import is_bulky, weight_bytes, weights_to_inputs
from sdk.base.text import one_line
from sdk.errors import InferenceError, InputError
from sdk.hardware.cpus import allowed_cpus
from sdk.interface import Array, Tensors
from sdk.limits import MAX_CHECK_SECONDS, MIB

# A model with more weights runs a region at a time, so its size does not decide the memory used.
MAX_WHOLE_BYTES = 128 * MIB
REGION_BYTES = 64 * MIB


def open_session(model: Path | bytes) -> Any:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = allowed_cpus()
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False
    # External weights then stay mapped and unread.
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        return ort.InferenceSession(
            model, options, providers=["CPUExecutionProvider"], enable_fallback=False
        )
    except Exception as cause:
        raise InferenceError(one_line(cause)) from cause


def load_without_weights(model: ir.Model) -> Any:
    """Open a session that shows whether the graph loads, and its types. Modifies `model`."""
    _take_weights(model)
    return open_session(serialize(model))


def answers(model: ir.Model, samples: Sequence[Tensors]) -> list[Tensors]:
    """Return the outputs for each sample. Raises `InferenceError` with the runtime's message."""
    if weight_bytes(model) <= MAX_WHOLE_BYTES:
        session = open_session(serialize(model))
        return [_run(session, sample) for sample in samples]
    outputs = names_of(model.graph.outputs)
    regions = divide(model, REGION_BYTES)
    last_use = {name: i for i, region in enumerate(regions) for name in names_of(region.inputs)}
    states = [dict(sample) for sample in samples]
    for index, region in enumerate(regions):
        _advance(cut(model, region), states)
        for name in names_of(region.inputs):
            if last_use[name] == index and name not in outputs:
                for state in states:
                    del state[name]
    return [{name: state[name] for name in outputs} for state in states]


def ensure_types(model: ir.Model, values: Iterable[ir.Value]) -> None:
    """Ask ONNX Runtime for the types that ONNX cannot infer: those after its private operators."""
    untyped = [
        value for value in dict.fromkeys(values) if value.type is None and not zipped_scores(value)
    ]
    if not untyped:
        return
    probe = cut(model, region_between(model.graph, model.graph.inputs, untyped))
    try:
        found = load_without_weights(probe).get_outputs()
        for value, output in zip(untyped, found, strict=True):
            value.dtype = ir.DataType[output.type.removeprefix("tensor(")[:-1].upper()]
    except (InferenceError, KeyError) as cause:
        raise InputError(
            f"The type of {untyped[0].name!r} is not recorded and cannot be worked out ({cause}). "
            "Cut at another tensor, or export the model with its value_info."
        ) from cause


def _advance(part: ir.Model, states: list[Tensors]) -> None:
    for value in part.graph.inputs:
        value.shape = None
        if value.type is None:
            value.dtype = ir.DataType.from_numpy(states[0][value.name or ""].dtype)
    weights = {name: _read(tensor) for name, tensor in _take_weights(part).items()}
    session = open_session(serialize(part))
    for state in states:
        state.update(_run(session, state | weights))


def _take_weights(part: ir.Model) -> dict[str, ir.TensorProtocol]:
    def can_feed(tensor: ir.TensorProtocol | None) -> bool:
        return tensor is not None and is_bulky(tensor) and tensor.dtype.numpy().isbuiltin == 1

    weights = part.graph.initializers.values()
    return weights_to_inputs(part.graph, (v for v in weights if can_feed(v.const_value)))


def _read(tensor: ir.TensorProtocol) -> Array:
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor.numpy()
    # Its own `numpy` maps the file, and keeps the pages for as long as the model lives.
    flat = np.fromfile(tensor.path, tensor.dtype.numpy(), tensor.size, offset=tensor.offset or 0)
    return flat.reshape(tensor.shape.numpy())


def _run(session: Any, available: Tensors) -> Tensors:
    names = [output.name for output in session.get_outputs()]
    feeds = {i.name: available[i.name] for i in session.get_inputs() if i.name in available}
    options = ort.RunOptions()
    options.log_severity_level = 4
    timer = threading.Timer(MAX_CHECK_SECONDS, setattr, (options, "terminate", True))
    timer.daemon = True
    timer.start()
    try:
        return dict(zip(names, session.run(names, feeds, options), strict=True))
    except Exception as cause:
        reason = f"no answer within {MAX_CHECK_SECONDS} s" if options.terminate else one_line(cause)
        raise InferenceError(reason) from cause
    finally:
        timer.cancel()
