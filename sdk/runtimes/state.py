"""Starts a model's state, and passes it from one call to the next."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from sdk.interface import Interface, StateTensor, Tensors


def first_state(interface: Interface, feeds: Tensors) -> Tensors:
    """Return the zeros that start a sequence whose first call has these other inputs."""
    dtypes = {spec.name: spec.dtype for spec in interface.inputs}
    state = {}
    for each in interface.state:
        shape = list(each.shape)
        for axis, name, its_axis in each.follows:
            shape[axis] = feeds[name].shape[its_axis]
        state[each.input] = np.zeros(shape, dtypes[each.input])
    return state


def next_state(state: Sequence[StateTensor], outputs: Tensors) -> Tensors:
    return {each.input: outputs[each.output] for each in state}
