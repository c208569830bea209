"""Small steps of graph surgery that the int8 converters share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from host_tools.graph.naming import FreshNames, fresh_tensor_names
from sdk.interface import Array


def constant_of(value: ir.Value | None) -> Array | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def scalar_of(value: ir.Value | None) -> float | None:
    array = constant_of(value)
    return None if array is None or array.size != 1 else float(array.item())


def operand(node: ir.Node, index: int) -> ir.Value | None:
    """Return an input, or None if it is left out."""
    return node.inputs[index] if index < len(node.inputs) else None


def data_of(node: ir.Node) -> ir.Value:
    """Return the first input, which no operator leaves out."""
    assert node.inputs[0] is not None
    return node.inputs[0]


def weights_of(node: ir.Node) -> Array:
    weights = constant_of(node.inputs[1])
    assert weights is not None
    return weights


def sole_reader(value: ir.Value) -> ir.Node | None:
    """Return the only node that reads `value`, or None if anything else needs it too."""
    readers = value.consumers()
    is_private = len(readers) == 1 and not value.is_graph_output()
    return readers[0] if is_private and readers[0].graph is value.graph else None


def is_gate(value: ir.Value) -> bool:
    writer = value.producer()
    return writer is not None and writer.op_type in ("Sigmoid", "HardSigmoid")


class Editor:
    """Adds constants and nodes to a model's main graph, under names that are not yet taken."""

    def __init__(self, model: ir.Model) -> None:
        self.graph = model.graph
        self._tensors = fresh_tensor_names(model)
        self._nodes = FreshNames(node.name for node in model.graph.all_nodes())

    def tensor_name(self, stem: str) -> str:
        return self._tensors.like(stem)

    def constant(self, stem: str, array: Any) -> ir.Value:
        tensor = ir.tensor(np.asarray(array, order="C"), name=self._tensors.like(stem))
        value = ir.val(tensor.name, tensor.dtype, ir.Shape(np.shape(array)), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def node(
        self,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        stem: str,
        results: int = 1,
        **attributes: Any,
    ) -> ir.Node:
        """Make a node that is in no graph yet. Its operator may be spelled "domain:Name"."""
        domain, _, name = op_type.rpartition(":")
        outputs = [ir.Value(name=self._tensors.like(stem)) for _ in range(results)]
        label = self._nodes.like(f"{stem}/{name}")
        return ir.node(name, inputs, attributes, domain=domain, outputs=outputs, name=label)

    def copy(self, node: ir.Node, *first_inputs: ir.Value) -> ir.Node:
        inputs = [*first_inputs, *node.inputs[len(first_inputs) :]]
        attributes: dict[str, Any] = dict(node.attributes)
        return self.node(node.op_type, inputs, f"{node.name}_copy", **attributes)

    def before(
        self,
        place: ir.Node,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        stem: str,
        **attributes: Any,
    ) -> ir.Value:
        node = self.node(op_type, inputs, stem, **attributes)
        self.graph.insert_before(place, node)
        return node.outputs[0]

    def set_constant(self, node: ir.Node, index: int, array: Array) -> None:
        """Give `node` another constant. Any other reader of the old one keeps it."""
        old = operand(node, index)
        node.resize_inputs(max(len(node.inputs), index + 1))
        if old is not None and len(old.uses()) == 1 and not old.is_graph_output():
            old.const_value = ir.tensor(np.asarray(array, order="C"), name=old.name)
            old.shape = ir.Shape(array.shape)
        else:
            node.replace_input_with(index, self.constant(f"{node.name}/input_{index}", array))

    def mark_changed(self, value: ir.Value) -> None:
        """Rename `value`, or `edge compare --layers` would take its new values for an error."""
        if not (value.name or "").endswith("_changed"):
            value.name = self.tensor_name(f"{value.name}_changed")

    def replace(self, node: ir.Node, result: ir.Value) -> None:
        """Remove `node`, and put `result` in the place of its output, under that output's name."""
        name = node.outputs[0].name
        self.take_over(node.outputs[0], result)
        self.graph.remove(node, safe=True)
        result.name = name

    @staticmethod
    def take_over(old: ir.Value, new: ir.Value, but: Sequence[ir.Node] = ()) -> None:
        """Make readers read `new`, which takes the name of `old` if that is an output."""
        new.type, new.shape = old.type, old.shape
        for reader, index in old.uses():
            if reader not in but:
                reader.replace_input_with(index, new)
        if old.is_graph_output():
            assert old.graph is not None
            outputs = old.graph.outputs
            for index in [index for index, value in enumerate(outputs) if value is old]:
                outputs[index] = new
            old.name, new.name = new.name, old.name
