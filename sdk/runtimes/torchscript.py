"""TorchScript on the CPU. Such a file is a program: load only one that you would run."""

from __future__ import annotations

import threading
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator

import numpy as np

from sdk.errors import InferenceError, InputError, UnavailableError
from sdk.hardware import fixes
from sdk.interface import Tensors, TensorSpec
from sdk.runtimes.base import Capability, Launch, Runner
from sdk.runtimes.forking import ProcessClaim
from sdk.runtimes.torchscript_files import (
    Signature,
    import_torch,
    load_script,
    named_leaves,
    number_arguments,
    reason,
)

# In a forked child it would wait for ever on the threads of its pool.
_claim = ProcessClaim("PyTorch")
_changing_threads = threading.Lock()


class TorchScriptRunner(Runner):
    def __init__(self, launch: Launch) -> None:
        _claim.make()
        with Path(launch.path).open("rb") as file:
            self._module, signature = load_script(file, launch.path)
        self._torch, self._threads = import_torch(), launch.threads
        self._numbers = number_arguments(self._module)
        self.inputs = launch.inputs or signature.inputs
        self.outputs = launch.outputs or signature.outputs or self._find_outputs(signature)

    def run(self, feeds: Tensors) -> Tensors:
        arrays = self._call(feeds).values()
        if len(arrays) != len(self.outputs):
            raise InferenceError(f"The model gave {len(arrays)} outputs, not {len(self.outputs)}.")
        return {spec.name: array for spec, array in zip(self.outputs, arrays)}

    def _call(self, feeds: Tensors) -> Tensors:
        try:
            with self._torch.no_grad(), self._thread_limit():
                # Copies both ways: a model may write to its input, or return its own buffer.
                tensors = {spec.name: self._torch.tensor(feeds[spec.name]) for spec in self.inputs}
                arguments = [
                    tensor.item() if name in self._numbers else tensor
                    for name, tensor in tensors.items()
                ]
                results = named_leaves(self._module(*arguments))
                return {
                    name: self._torch.as_tensor(value).detach().numpy().copy()
                    for name, value in results.items()
                }
        except Exception as cause:
            raise InferenceError(f"PyTorch failed to run the model: {reason(cause)}") from cause

    @contextmanager
    def _thread_limit(self) -> Iterator[None]:
        """The app shares PyTorch's one thread count, so only lower it, and only for a call."""
        if self._torch.get_num_threads() <= self._threads and not _changing_threads.locked():
            yield
            return
        with _changing_threads:
            before = self._torch.get_num_threads()
            self._torch.set_num_threads(min(before, self._threads))
            try:
                yield
            finally:
                self._torch.set_num_threads(before)

    def _find_outputs(self, signature: Signature) -> tuple[TensorSpec, ...]:
        shapes = signature.example_shapes
        if any(spec.name not in shapes for spec in self.inputs):
            raise InputError(
                "The TorchScript file does not say what its outputs are. Record them with: edge "
                f"convert FILE --to torchscript --shape {self.inputs[0].name}=1x3x224x224 -o OUT.pt"
            )
        arrays = self._call({x.name: np.ones(shapes[x.name], x.dtype) for x in self.inputs})
        return tuple(TensorSpec(name, array.dtype.name, None) for name, array in arrays.items())


def open_runner(launch: Launch) -> Runner:
    return TorchScriptRunner(launch)


def probe(provider: str) -> Capability:
    try:
        torch = import_torch()
    except UnavailableError as error:
        return fixes.unavailable("torch", provider, error, None)
    version = str(torch.__version__)
    try:
        torch.jit.CompilationUnit("def f(x):\n  return x + x\n").f(torch.ones(1)).numpy()
    except Exception as cause:
        return Capability("torch", provider, False, version=version, reason=reason(cause))
    return Capability("torch", provider, True, version=version)
