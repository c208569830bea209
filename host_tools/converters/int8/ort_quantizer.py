"""Runs one of ONNX Runtime's quantizers, which read and write files."""

import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import onnx_ir as ir

from host_tools.converters.editor import Editor
from host_tools.graph.cutting import Region, cut
from host_tools.graph.files.loading import load_model
from host_tools.graph.files.saving import needs_weights_file, save_model

# A function of the source's path and the result's, and of `use_external_data_format`.
Quantizer = Callable[..., None]

# A quantizer searches its whole model for each tensor, so its time is quadratic in the layers.
LAYERS_AT_ONCE = 128


@contextmanager
def quantized(quantizer: Quantizer, model: ir.Model, folder: Path) -> Iterator[ir.Model]:
    """Yield a quantized copy. Its weights may be in files that last only as long as the context."""
    # Windows cannot delete weights that are still mapped. They go with `folder`.
    with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as scratch:
        before, after = Path(scratch, "float.onnx"), Path(scratch, "quantized.onnx")
        save_model(model, before)
        level = logging.root.manager.disable
        logging.disable(logging.WARNING)  # It advises steps that are done already.
        try:
            quantizer(before, after, use_external_data_format=needs_weights_file(model))
        finally:
            logging.disable(level)
        result = load_model(after)
        result.ir_version = model.ir_version
        result.metadata_props.clear()
        result.metadata_props.update(model.metadata_props)
        yield result


def quantize_in_parts(
    quantizer: Quantizer, model: ir.Model, layers: Sequence[ir.Node], folder: Path
) -> None:
    """Quantize `layers` in place, a few at a time. The quantizer must need no other node."""
    splicer = _Splicer(model)
    for start in range(0, len(layers), LAYERS_AT_ONCE):
        part = layers[start : start + LAYERS_AT_ONCE]
        with quantized(quantizer, _model_of(part, model), folder) as result:
            splicer.replace(part, result)
    model.graph.sort()


def _model_of(layers: Sequence[ir.Node], model: ir.Model) -> ir.Model:
    written = {value.name: value for node in layers for value in node.outputs if value.name}
    read = dict.fromkeys(value for node in layers for value in node.inputs if value is not None)
    inputs = [value for value in read if value.name not in written and not value.is_initializer()]
    part = cut(model, Region(layers, inputs, list(written.values())))
    for value in (*part.graph.inputs, *part.graph.outputs):
        value.dtype = value.dtype or ir.DataType.FLOAT  # Like the layers' weights.
    return part


class _Splicer:
    """Splices quantized parts into a model. A weight or input that parts share is kept once."""

    def __init__(self, model: ir.Model) -> None:
        self._edit = Editor(model)
        # By their names in the parts.
        self._added: dict[str | None, ir.Value] = {}

    def replace(self, layers: Sequence[ir.Node], part: ir.Model) -> None:
        edit, added = self._edit, self._added
        own = {v.name: v for node in layers for v in (*node.inputs, *node.outputs) if v and v.name}
        edit.graph.opset_imports.update(part.opset_imports)
        for name, weight in part.graph.initializers.items():
            if name not in own and name not in added and weight.const_value is not None:
                added[name] = edit.constant(name, weight.const_value.numpy().copy())
        for node in part.graph:
            if any(value.name in added for value in node.outputs):
                continue
            inputs = [v and (own.get(v.name or "") or added[v.name]) for v in node.inputs]
            copy = ir.Node(
                node.domain,
                node.op_type,
                inputs,
                node.attributes.values(),
                name=node.name,
                outputs=[ir.Value(name=v.name and edit.tensor_name(v.name)) for v in node.outputs],
            )
            edit.graph.insert_before(layers[0], copy)
            for old, new in zip(node.outputs, copy.outputs, strict=True):
                if old.name in own:
                    edit.take_over(own[old.name], new)
                    new.name, own[old.name] = old.name, new
                elif old.name:
                    added[old.name] = new
        edit.graph.remove(layers, safe=True)
