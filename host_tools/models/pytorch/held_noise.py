"""Makes PyTorch draw the fixed noise that `hold_noise` gives ONNX, so the two can be compared."""

from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from host_tools.graph.checking.noise import NORMAL, UNIFORM

_PATTERNS = {"randn": NORMAL, "randn_like": NORMAL, "rand": UNIFORM, "rand_like": UNIFORM}


class HeldNoise(TorchDispatchMode):  # type: ignore[misc]
    was_drawn = False

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        pattern = _PATTERNS.get(function.overloadpacket.__name__)
        if pattern is None:
            return result
        self.was_drawn = True
        return result.copy_(torch.from_numpy(np.resize(pattern, tuple(result.shape))))
