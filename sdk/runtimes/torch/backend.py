"""TorchScript on the CPU. Such a file is a program: load only one that you would run."""

from __future__ import annotations

import io
import threading
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterator

import numpy as np

from sdk.errors import InferenceError, InputError, UnavailableError
from sdk.hardware import fixes
from sdk.hardware.capability import Capability
from sdk.interface import Tensors, TensorSpec
from sdk.runtimes.forking import ProcessClaim
from sdk.runtimes.runner import Runner, RunnerConfig
from sdk.runtimes.torch.files import (
    Signature,
    import_torch,
    load_script,
    named_leaves,
    number_arguments,
    reason,
    script_metadata,
)
from sdk.runtimes.torch.state import changes_itself

# In a forked child it would wait for ever on the threads of its pool.
_claim = ProcessClaim("PyTorch")
_changing_settings = threading.Lock()


class TorchScriptRunner(Runner):
    def __init__(self, config: RunnerConfig) -> None:
        _claim.make()
        with Path(config.path).open("rb") as file:
            self._module, signature = load_script(file, config.path)
        self.metadata = script_metadata(Path(config.path))
        self._torch, self._threads = import_torch(), config.threads
        self._numbers = number_arguments(self._module)
        # A module that changes its own state is loaded again for each call.
        self._saved = Path(config.path).read_bytes() if changes_itself(self._module) else None
        self.inputs = config.inputs or signature.inputs
        self.outputs = config.outputs or signature.outputs or self._find_outputs(signature)

    def run(self, feeds: Tensors) -> Tensors:
        arrays = self._call(feeds).values()
        if len(arrays) != len(self.outputs):
            raise InferenceError(f"The model gave {len(arrays)} outputs, not {len(self.outputs)}.")
        return {spec.name: array for spec, array in zip(self.outputs, arrays)}

    def _call(self, feeds: Tensors) -> Tensors:
        try:
            module = self._module
            if self._saved is not None:
                module = self._torch.jit.load(io.BytesIO(self._saved), map_location="cpu").eval()
            with self._torch.no_grad(), self._no_autocast(), self._own_settings():
                # Copies both ways: a model may write to its input, or return its own buffer.
                tensors = {spec.name: self._torch.tensor(feeds[spec.name]) for spec in self.inputs}
                arguments = [
                    tensor.item() if name in self._numbers else tensor
                    for name, tensor in tensors.items()
                ]
                results = named_leaves(module(*arguments))
                return {
                    name: self._torch.as_tensor(value).detach().numpy().copy()
                    for name, value in results.items()
                }
        except Exception as cause:
            raise InferenceError(f"PyTorch failed to run the model: {reason(cause)}") from cause

    def _no_autocast(self) -> Any:
        return self._torch.autocast("cpu", enabled=False)

    @contextmanager
    def _own_settings(self) -> Iterator[None]:
        """The app shares PyTorch's threads and precision, so change them only for a call."""
        torch, onednn = self._torch, self._torch.backends.mkldnn
        is_lowered = _is_precision_lowered(torch)
        is_fit = torch.get_num_threads() <= self._threads and not is_lowered
        if is_fit and not _changing_settings.locked():
            yield
            return
        with _changing_settings:
            threads, was_enabled = torch.get_num_threads(), onednn.enabled
            torch.set_num_threads(min(threads, self._threads))
            onednn.enabled = was_enabled and not is_lowered
            try:
                yield
            finally:
                torch.set_num_threads(threads)
                onednn.enabled = was_enabled

    def _find_outputs(self, signature: Signature) -> tuple[TensorSpec, ...]:
        shapes = signature.example_shapes
        if any(spec.name not in shapes for spec in self.inputs):
            raise InputError(
                "The TorchScript file does not say what its outputs are. Record them with: edge "
                f"convert FILE --to torchscript --shape {self.inputs[0].name}=1x3x224x224 -o OUT.pt"
            )
        arrays = self._call({x.name: np.ones(shapes[x.name], x.dtype) for x in self.inputs})
        return tuple(TensorSpec(name, array.dtype.name, None) for name, array in arrays.items())


def _is_precision_lowered(torch: Any) -> bool:
    """Whether the app lets oneDNN compute float32 in TF32 or bf16. No other CPU kernel does."""
    onednn = torch.backends.mkldnn
    if not hasattr(onednn, "matmul"):  # Older versions have one setting.
        return bool(torch.get_float32_matmul_precision() != "highest")
    kinds = (onednn.matmul, onednn.conv, onednn.rnn)
    return any(kind.fp32_precision in ("tf32", "bf16") for kind in kinds)


def open_runner(config: RunnerConfig) -> Runner:
    return TorchScriptRunner(config)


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
