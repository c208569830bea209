"""Ranks layers by the error that int8 adds to the answers, against the time that it saves.

Each layer in turn computes as it would in int8, while all the others stay in float. One model holds
the float and the int8 version of every layer behind an If, so it is loaded only once.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from host_tools.converters.base import ConverterInput
from host_tools.converters.editor import Editor, data_of, weights_of
from host_tools.converters.int8.calibration.activations import open_model, spread, watch
from host_tools.converters.int8.dynamic import DynamicInt8
from host_tools.converters.int8.mixed.score import Scorer
from host_tools.converters.int8.qdq import output_axis
from host_tools.converters.int8.static import StaticInt8
from sdk.interface import Tensors

# A float layer among static int8 ones restores, transposes and quantizes its tensors. That takes
# about as long for each value as int8 saves on this many products.
_PRODUCTS_PER_VALUE = 32
# A ranking uses as many samples as fit in this many products, within the bounds below.
_BUDGET = 5e11
_MIN_SAMPLES, _MAX_SAMPLES = 2, 32


@dataclass(frozen=True)
class RankedLayer:
    name: str
    # The layer's share of the model's products, and of the time that an all-float model loses.
    work: float
    cost: float


def rank_layers(
    plan: StaticInt8 | DynamicInt8, scorer: Scorer, source: ConverterInput
) -> list[RankedLayer]:
    """Rank the layers, starting with those that do the most harm for the least gain."""
    products, values = _sizes(plan, scorer.feeds[0], source)
    costs = products + (_PRODUCTS_PER_VALUE * values if isinstance(plan, StaticInt8) else 0)
    affordable = _BUDGET / (len(costs) * costs.sum())
    feeds = spread(scorer.feeds, int(np.clip(affordable, _MIN_SAMPLES, _MAX_SAMPLES)))
    model, switch = _switchable(plan)
    # Fused, the float weights between the imitation's pairs would be quantized once more.
    runner = open_model(model, source.folder, {"session.disable_quant_qdq": "1"})

    def answers(index: int) -> list[Tensors]:
        results = (runner.run({**sample, switch: np.array(index, np.int64)}) for sample in feeds)
        return [{name: result[name] for name in scorer.judged} for result in results]

    exact, errors = answers(-1), []
    for index in range(len(costs)):
        source.progress(f"onnx-mixed: ranking layer {index + 1} of {len(costs)}")
        errors.append(scorer.error(exact, answers(index)))
    layers = [
        RankedLayer(node.name or "", work / products.sum(), cost / costs.sum())
        for node, work, cost in zip(plan.layers, products, costs, strict=True)
    ]
    return [layers[index] for index in np.argsort(-np.array(errors) / costs, kind="stable")]


def _sizes(plan: StaticInt8 | DynamicInt8, sample: Tensors, source: ConverterInput) -> np.ndarray:
    """Count each layer's products, and the values that it reads and writes."""
    ends = [(data_of(node), node.outputs[0]) for node in plan.layers]
    (tensors,) = watch(plan.model, (end for pair in ends for end in pair), [sample], source.folder)
    sizes = []
    for node, (read, written) in zip(plan.layers, ends, strict=True):
        weights = weights_of(node)
        each = weights.size / weights.shape[output_axis(node)]
        sizes.append((tensors[written].size * each, tensors[read].size + tensors[written].size))
    return np.asarray(np.array(sizes).T + 1)


def _switchable(plan: StaticInt8 | DynamicInt8) -> tuple[ir.Model, str]:
    """Return a copy of the model, and its new input that selects the one layer to run in int8."""
    model = plan.model.clone()
    edit, nodes = Editor(model), {node.name: node for node in model.graph}
    switch = ir.val(edit.tensor_name("layer"), ir.DataType.INT64, ir.Shape([]))
    model.graph.inputs.append(switch)
    for index, node in enumerate(nodes[layer.name] for layer in plan.layers):
        number = edit.constant("number", np.int64(index))
        is_chosen = edit.before(node, "Equal", [switch, number], "is_chosen")
        bodies = {"then_branch": plan.imitate(node, edit), "else_branch": [edit.copy(node)]}
        branches = {
            role: ir.Graph([], steps[-1].outputs, nodes=steps, name=role)
            for role, steps in bodies.items()
        }
        for steps in bodies.values():
            steps[-1].outputs[0].dtype = ir.DataType.FLOAT
        edit.take_over(node.outputs[0], edit.before(node, "If", [is_chosen], "either", **branches))
        model.graph.remove(node, safe=True)
    return model, switch.name or ""
