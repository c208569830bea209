"""Finds what a TFLite file carries over from one call to the next.

The interpreter does not tell, and tflite-runtime has no schema, so the flatbuffer is read here.
"""

from __future__ import annotations

import mmap
import struct
from enum import Enum, auto
from pathlib import Path
from typing import Callable, TypeVar

from sdk.errors import InferenceError
from sdk.runtimes.litert.flatbuffer import Table
from sdk.runtimes.runner import RunnerConfig

T = TypeVar("T")

# Builtin operators, and the numbers of the fields that are read, from TFLite's schema.
_CALL_ONCE, _ASSIGN_VARIABLE = 129, 144
_MODEL_CODES, _MODEL_SUBGRAPHS = 1, 2
_CODE_BUILTIN = 3
_SUBGRAPH_TENSORS, _SUBGRAPH_OPERATORS = 0, 3
_TENSOR_IS_VARIABLE = 5
_OPERATOR_CODE, _OPERATOR_OPTIONS = 0, 4
_CALL_ONCE_SUBGRAPH = 0


class State(Enum):
    NONE = auto()
    # Variable tensors of the main graph, as a fused LSTM has. `reset_all_variables` clears them.
    RESETTABLE = auto()
    # Resource variables, or variable tensors in a loop. Only a new interpreter is sure to lack it.
    LASTING = auto()


def has_own_state(config: RunnerConfig) -> bool:
    """Whether a stream keeps the file's variables. A converted file has all state as tensors."""
    is_ready_made = config.runtime == "litert" and not config.input_bindings
    return is_ready_made and find_state(config.path) is not State.NONE


def find_state(path: str) -> State:
    return _read(path, _state_of)


def variable_tensors(path: str) -> list[int]:
    """Return the indices of the main graph's variable tensors."""
    return _read(path, lambda model: _variables(model.tables(_MODEL_SUBGRAPHS)[0]))


def _variables(subgraph: Table) -> list[int]:
    tensors = enumerate(subgraph.tables(_SUBGRAPH_TENSORS))
    return [index for index, tensor in tensors if tensor.number(_TENSOR_IS_VARIABLE, "B")]


def _read(path: str, find: Callable[[Table], T]) -> T:
    try:
        with Path(path).open("rb") as file, mmap.mmap(
            file.fileno(), 0, access=mmap.ACCESS_READ
        ) as data:
            return find(Table(data, 0))
    except (OSError, LookupError, ValueError, struct.error) as cause:
        raise InferenceError(f"The TFLite file cannot be read: {cause}. Copy it again.") from cause


def _state_of(model: Table) -> State:
    subgraphs = model.tables(_MODEL_SUBGRAPHS)
    has_variables = [bool(_variables(each)) for each in subgraphs]
    codes = [code.number(_CODE_BUILTIN, "i") for code in model.tables(_MODEL_CODES)]
    assigning, initialising = set(), set()
    for index, subgraph in enumerate(subgraphs if _ASSIGN_VARIABLE in codes else ()):
        for operator in subgraph.tables(_SUBGRAPH_OPERATORS):
            code = codes[operator.number(_OPERATOR_CODE, "I")]
            if code == _ASSIGN_VARIABLE:
                assigning.add(index)
            elif code == _CALL_ONCE and (options := operator.table(_OPERATOR_OPTIONS)):
                initialising.add(options.number(_CALL_ONCE_SUBGRAPH, "i"))
    # A variable that is only ever initialised is a weight.
    if assigning - initialising or any(has_variables[1:]):
        return State.LASTING
    return State.RESETTABLE if any(has_variables) else State.NONE
