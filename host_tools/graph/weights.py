"""Finds the tensors that a model holds, wherever they are kept, without reading them."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import onnx_ir as ir

from sdk.errors import InputError
from sdk.limits import KIB

# Smaller tensors may be shapes or axes, which shape inference must be able to read in place.
INLINE_BYTES = 1024
# Copies of smaller tensors add little to a large model's memory.
LARGE_BYTES = 128 * KIB

Replace = Callable[[ir.TensorProtocol], ir.TensorProtocol]


def all_graphs(model: ir.Model) -> Iterator[ir.Graph]:
    """The main graph, the local functions, and every If, Loop and Scan body in them."""
    yield from model.graphs()
    for function in model.functions.values():
        yield function.graph
        yield from function.subgraphs()


def all_tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    for graph in all_graphs(model):
        for value in graph.initializers.values():
            if value.const_value is not None:
                yield value.const_value
        for node in graph:
            yield from (attribute.value for attribute in tensor_attributes(node))


def replace_tensors(model: ir.Model, replace: Replace) -> None:
    """Put `replace(tensor)` in the place of each tensor of `all_tensors`."""
    for graph in all_graphs(model):
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = replace(value.const_value)
        for node in graph:
            for old in tensor_attributes(node):
                if (tensor := replace(old.value)) is not old.value:
                    node.attributes[old.name] = ir.AttrTensor(old.name, tensor)


@contextmanager
def tensors_replaced(model: ir.Model, replace: Replace) -> Iterator[None]:
    """`replace_tensors` for the length of a block."""
    originals = iter(list(all_tensors(model)))
    try:
        replace_tensors(model, replace)
        yield
    finally:
        replace_tensors(model, lambda _: next(originals))


def tensor_attributes(node: ir.Node) -> list[ir.Attr]:
    return [
        attribute
        for attribute in node.attributes.values()
        if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref()
    ]


def tensor_bytes(tensor: ir.TensorProtocol) -> int:
    if tensor.dtype == ir.DataType.STRING:
        return sum(map(len, tensor.numpy().flat))
    return tensor.nbytes


def weight_bytes(model: ir.Model) -> int:
    return sum(map(tensor_bytes, all_tensors(model)))


def is_bulky(tensor: ir.TensorProtocol) -> bool:
    return tensor.dtype != ir.DataType.STRING and tensor.nbytes > INLINE_BYTES


def is_large(tensor: ir.TensorProtocol) -> bool:
    return is_bulky(tensor) and tensor.nbytes > LARGE_BYTES


def detached(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """Copy a tensor that was read from protobuf, so that it frees the rest of the message."""
    if isinstance(tensor, ir.serde.TensorProtoTensor):
        return ir.serde.TensorProtoTensor(copy.deepcopy(tensor.raw))
    return tensor


def lazy_tensor(like: ir.TensorProtocol, read: Callable[[], ir.TensorProtocol]) -> ir.LazyTensor:
    return ir.LazyTensor(
        read,
        like.dtype,
        ir.Shape(like.shape.numpy()),
        name=like.name,
        doc_string=like.doc_string,
        metadata_props=dict(like.metadata_props),
    )


def write_tensor(tensor: ir.TensorProtocol, file: BinaryIO) -> None:
    if isinstance(tensor, ir.ExternalTensor):
        tensor.tofile(file)
    elif (written := file.write(tensor.tobytes())) != tensor.nbytes:
        raise InputError(
            f"The weight {tensor.name!r} has {written:,} bytes, and its shape needs "
            f"{tensor.nbytes:,}. Export the model again."
        )


def in_memory(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor
    return ir.external_data.convert_tensors_from_external([tensor])[0]


def external_tensor(
    like: ir.TensorProtocol, location: str, offset: int, folder: Path
) -> ir.ExternalTensor:
    return ir.ExternalTensor(
        location,
        offset,
        like.nbytes,
        like.dtype,
        shape=ir.Shape(like.shape.numpy()),
        name=like.name or "",
        doc_string=like.doc_string,
        metadata_props=dict(like.metadata_props),
        base_dir=folder,
    )


def weights_to_inputs(graph: ir.Graph, values: Iterable[ir.Value]) -> dict[str, ir.TensorProtocol]:
    """Turn these weights of `graph` into inputs, and return their tensors by name."""
    taken = {}
    for value in list(values):
        name, tensor = value.name or "", value.const_value
        assert tensor is not None
        graph.initializers.pop(name)
        value.const_value, value.dtype, value.shape = (
            None,
            tensor.dtype,
            ir.Shape(tensor.shape.numpy()),
        )
        graph.inputs.append(value)
        taken[name] = tensor
    return taken


def value_bytes(value: ir.Value) -> int:
    return 0 if value.const_value is None else tensor_bytes(value.const_value)
