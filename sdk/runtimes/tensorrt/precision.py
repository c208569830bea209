"""Holds a TensorRT network to the float types of the ONNX file that it was parsed from."""

from __future__ import annotations

from typing import Any

from sdk.errors import InferenceError


def is_strongly_typed(trt: Any) -> bool:
    """Return True for TensorRT 10 and later, which follow the file's types by themselves."""
    return hasattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED")


def keep_float_types(trt: Any, network: Any) -> None:
    """Prepare a network for an fp16 build. Raises `InferenceError` if none of it is fp16."""
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    if is_strongly_typed(trt):
        tensors = (tensor for layer in layers for tensor in (*_inputs(layer), *_outputs(layer)))
        has_fp16 = any(tensor.dtype == trt.DataType.HALF for tensor in tensors)
    else:
        fp16_tensors = _find_fp16_tensors(trt, layers)
        _pin_fp32_layers(trt, layers, fp16_tensors)
        has_fp16 = bool(fp16_tensors)
    if not has_fp16:
        raise InferenceError(
            "The model has no fp16 tensor, so its engine would be fp32. "
            "Convert it first, with `edge quantize --mode fp16`."
        )


def _find_fp16_tensors(trt: Any, layers: list[Any]) -> set[str]:
    """Return the names of the tensors that are fp16 in the file.

    TensorRT 8 chooses types during the build, and until then an fp16 tensor may read as FLOAT. So
    this follows fp16 from where it starts: the network's inputs, the casts and the weights.
    """
    fp32, fp16 = trt.DataType.FLOAT, trt.DataType.HALF
    names: set[str] = set()
    for layer in layers:
        inputs = _inputs(layer)
        names.update(tensor.name for tensor in inputs if tensor.dtype == fp16)
        floats = [tensor.name for tensor in _outputs(layer) if tensor.dtype in (fp32, fp16)]
        if not floats:
            continue
        declared = _declared_type(trt, layer)
        if declared == fp16 or (declared is None and any(each.name in names for each in inputs)):
            names.update(floats)
    return names


def _declared_type(trt: Any, layer: Any) -> Any:
    """Return the output type of a cast or a float constant, or None for any other layer."""
    # The bindings return every layer as an ILayer. NVIDIA's own tools downcast it in this way.
    if layer.type.name == "CONSTANT":
        layer.__class__ = trt.IConstantLayer
        return trt.DataType.HALF if layer.weights.dtype == "float16" else trt.DataType.FLOAT
    if layer.type.name == "CAST":
        layer.__class__ = trt.ICastLayer
        return layer.to_type
    # TensorRT 8.5 has no cast layer, so its parser sets the output type of an identity layer.
    return layer.get_output_type(0) if layer.output_type_is_set(0) else None


def _pin_fp32_layers(trt: Any, layers: list[Any], fp16_tensors: set[str]) -> None:
    """Stop TensorRT 8 from using fp16 in the layers that the file keeps in fp32."""
    fp32 = trt.DataType.FLOAT
    for layer in layers:
        inputs, outputs = _inputs(layer), _outputs(layer)
        if any(tensor.name in fp16_tensors for tensor in (*inputs, *outputs)):
            continue
        takes_floats = not inputs or any(tensor.dtype == fp32 for tensor in inputs)
        if takes_floats and outputs and outputs[0].dtype == fp32:
            layer.precision = fp32
            for index, tensor in enumerate(outputs):
                if tensor.dtype == fp32:  # A TopK also gives indices.
                    layer.set_output_type(index, fp32)


def _inputs(layer: Any) -> list[Any]:
    tensors = map(layer.get_input, range(layer.num_inputs))
    return [tensor for tensor in tensors if tensor is not None]


def _outputs(layer: Any) -> list[Any]:
    return [layer.get_output(index) for index in range(layer.num_outputs)]
