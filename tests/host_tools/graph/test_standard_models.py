"""What plain ONNX Runtime gets right, edgeship gets right or refuses by name.

With `--full`, one model of each operator and each kind of tensor is tried. Set
`EDGE_TEST_ALL_ONNX=1` to try all of them, which takes about a quarter of an hour.
"""

import os
import re

import onnx
import pytest

from sdk.errors import EdgeError, InputError
from tests.host_tools.graph import standard

pytestmark = pytest.mark.usefixtures("shared_worker")

WAYS = [standard.loaded, standard.simplified, standard.built]
FAIR_REFUSAL = re.compile(
    r"[Ii]nput .*(seq|optional)|Output .* not a plain tensor|has no inputs|only NaN or infinity"
)


def fault(way, case, folder):
    path, is_right = folder / "model.onnx", standard.runtime_is_right(case)
    onnx.save(case.model, path)
    try:
        found = way(case, path)
        if is_right:
            standard.assert_right(case, found)
    except EdgeError as error:
        if is_right and not (isinstance(error, InputError) and FAIR_REFUSAL.search(str(error))):
            return f"{case.name} is refused: {error}"
    except Exception as error:
        return f"{case.name}: {error!r}"
    return None


def faults(way, cases, folder):
    assert any(map(standard.runtime_is_right, cases))
    return [found for case in cases if (found := fault(way, case, folder))]


def traits(case):
    graph = case.model.graph
    yield from ((node.op_type, bool(graph.initializer)) for node in graph.node)
    for side, values in (("input", graph.input), ("output", graph.output)):
        for value in values:
            tensor = value.type.tensor_type
            sizes = [size.dim_value for size in tensor.shape.dim]
            yield side, value.type.WhichOneof("value"), tensor.elem_type, not sizes, 0 in sizes


@pytest.fixture(scope="module")
def sweep():
    cases = [*standard.node_cases(), *standard.stored_cases()]
    cases += filter(None, [case.with_weights() for case in cases])
    if os.environ.get("EDGE_TEST_ALL_ONNX"):
        return cases
    chosen, seen = [], set()
    for case in cases:
        is_right = standard.runtime_is_right(case)
        if new := {(trait, is_right) for trait in traits(case)} - seen:
            chosen.append(case)
            seen |= new
    return chosen


@pytest.mark.parametrize("way", WAYS)
def test_a_few(way, tmp_path):
    names = ("expand_shape_model1", "sequence_model1", "sequence_model4", "monday_empty_output")
    cases = [case for case in standard.stored_cases() if case.name.endswith(names)]
    assert len(cases) == len(names)
    assert faults(way, cases, tmp_path) == []


@pytest.mark.full
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("way", WAYS)
def test_sweep(way, sweep, tmp_path):
    assert faults(way, sweep, tmp_path) == []
