"""Copies a module, since tracing and running it would change its buffers, mode and device."""

import copy
from typing import Any

import torch

from sdk.errors import InputError
from sdk.runtimes.torch.files import reason


def evaluation_copy(module: Any) -> Any:
    """Copy the module to the CPU in evaluation mode, without wrappers such as DataParallel."""
    while isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        module = module.module
    module = getattr(module, "_orig_mod", module)  # Inside torch.compile.
    return _copy_to_cpu(module).eval()


def program_copy(program: Any) -> Any:
    """Copy an exported program's module, which must be in evaluation mode and on the CPU."""
    for node in program.graph.nodes:
        parameters = node.target._schema.arguments if hasattr(node.target, "_schema") else ()
        given = dict(
            zip((each.name for each in parameters), node.args, strict=False), **node.kwargs
        )
        training = given.get("training") is True or given.get("train") is True
        if training or str(given.get("device") or "cpu") != "cpu":
            where = "in training mode" if training else f"on {given['device']}"
            raise InputError(
                f"The program was exported {where}. Export model.eval().cpu() instead."
            )
    return _copy_to_cpu(program.module())


def _copy_to_cpu(module: Any) -> Any:
    # Tensors go straight to the CPU, so that a full GPU need not hold a second copy.
    copies: dict[int, Any] = {}
    try:
        for part in module.modules():
            for value in (*part.parameters(False), *part.buffers(False), *vars(part).values()):
                if isinstance(value, torch.nn.Parameter):
                    # Attention layers with frozen weights take a fused path that ONNX lacks.
                    data = value.detach().to("cpu", copy=True)
                    copies[id(value)] = torch.nn.Parameter(data, data.is_floating_point())
                elif torch.is_tensor(value):
                    copies[id(value)] = value.detach().to("cpu", copy=True)
                elif not _can_copy(value):
                    copies[id(value)] = value
        return copy.deepcopy(module, copies).cpu()
    except Exception as cause:
        raise InputError(
            f"The model cannot be copied for the export: {reason(cause)}. Load its weights, and "
            "make sure that copy.deepcopy(model) works."
        ) from cause


def _can_copy(value: object) -> bool:
    """Locks and open files cannot be copied, and are no part of the model's state."""
    try:
        return isinstance(value, torch.nn.Module) or copy.copy(value) is not None
    except Exception:
        return False
