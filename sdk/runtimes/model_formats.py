"""The table of model formats: how to recognise each one's files, and which backend runs them."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Callable, NamedTuple

from msgspec.structs import replace

from sdk.bundle import BUNDLE_SUFFIX
from sdk.runtimes.ends import Ends
from sdk.runtimes.litert import ends as tflite_ends
from sdk.runtimes.litert.edgetpu import is_compiled
from sdk.runtimes.ncnn import ends as ncnn_ends
from sdk.runtimes.runner import RunnerConfig
from sdk.runtimes.torch.files import file_kind

# Every format's magic bytes lie within this many from the start of a file.
HEAD_BYTES = 64


class ModelFormat(NamedTuple):
    name: str
    # What a message calls one of its files.
    noun: str
    # The usual one comes first.
    suffixes: tuple[str, ...]
    # A regular expression for the start of a file.
    magic: bytes | None = None
    # The runtime and provider that run a plain file.
    backend: tuple[str, str] | None = None
    # For a format of two files: the suffix of the second, which holds the weights.
    weights_suffix: str | None = None
    # Adds what the file itself says about how to run it.
    configure: Callable[[RunnerConfig], RunnerConfig] | None = None
    # Recognises a file whose format has no magic bytes.
    sniff: Callable[[Path], bool] | None = None
    # For a format whose converter changes the inputs and outputs: these two keep the original's.
    append_ends: Callable[[Path, Ends], None] | None = None
    read_ends: Callable[[Path], Ends | None] | None = None

    @property
    def runtime(self) -> str:
        assert self.backend is not None, f"{self.noun} has no runtime of its own"
        return self.backend[0]

    def has_magic(self, head: bytes) -> bool:
        return self.magic is not None and re.match(self.magic, head, re.DOTALL) is not None

    def runner_config(self, path: Path, threads: int) -> RunnerConfig:
        """How to run a plain file of this format."""
        assert self.backend is not None, f"{self.noun} has no runtime of its own"
        runtime, provider = self.backend
        config = RunnerConfig(path=str(path), runtime=runtime, provider=provider, threads=threads)
        if ends := self.recorded_ends(path):
            config = ends.apply_to(config)
        return self.configure(config) if self.configure else config

    def recorded_ends(self, path: Path) -> Ends | None:
        """The original's inputs and outputs, if `edge convert` recorded them in the file."""
        return self.read_ends(path) if self.read_ends else None

    def weights_beside(self, path: Path) -> Path | None:
        """Where a plain file at `path` has its weights, if this is a format of two files."""
        return path.with_suffix(self.weights_suffix) if self.weights_suffix else None


def _configure_tflite(config: RunnerConfig) -> RunnerConfig:
    return replace(config, provider="edgetpu") if is_compiled(config.path) else config


def _is_pytorch(path: Path) -> bool:
    with path.open("rb") as file:
        return file_kind(file) is not None


ONNX = ModelFormat(
    "onnx",
    "an ONNX model",
    (".onnx",),
    # The IR version, and then another field of ModelProto. Protobuf allows other orders.
    magic=rb"\x08[\x01-\x3f][\x12\x1a\x22\x28\x32\x3a\x42]",
    backend=("onnxruntime", "cpu"),
)
TFLITE = ModelFormat(
    "tflite",
    "a TFLite model",
    (".tflite",),
    magic=rb"....TFL3",
    backend=("litert", "cpu"),
    configure=_configure_tflite,
    append_ends=tflite_ends.append_ends,
    read_ends=tflite_ends.read_ends,
)
NCNN = ModelFormat(
    "ncnn",
    "an ncnn model",
    (".param",),
    magic=rb"7767517\s",
    backend=("ncnn", "cpu"),
    weights_suffix=".bin",
    append_ends=ncnn_ends.append_ends,
    read_ends=ncnn_ends.read_ends,
)
TENSORRT = ModelFormat(
    "tensorrt",
    "a TensorRT engine",
    (".engine", ".plan", ".trt"),
    magic=rb".trt",
    backend=("tensorrt", "tensorrt"),
)
# Only TorchScript runs. The backend refuses a .pt2 program or a checkpoint, with the next step.
PYTORCH = ModelFormat(
    "pytorch",
    "a PyTorch model",
    (".pt", ".pth", ".ts", ".torchscript", ".pt2", ".ckpt"),
    backend=("torch", "cpu"),
    sniff=_is_pytorch,
)
# A zip names its first member at byte 30.
BUNDLE = ModelFormat("bundle", "a bundle", (BUNDLE_SUFFIX,), magic=rb"PK.{28}manifest\.json")

# ONNX has the least distinctive magic bytes, so it is tried last.
FORMATS = (TFLITE, NCNN, TENSORRT, PYTORCH, BUNDLE, ONNX)
MODEL_SUFFIXES = tuple(suffix for each in FORMATS for suffix in each.suffixes)


def format_by_suffix(path: Path) -> ModelFormat | None:
    return next((each for each in FORMATS if path.suffix.lower() in each.suffixes), None)


def format_by_magic(head: bytes) -> ModelFormat | None:
    return next((each for each in FORMATS if each.has_magic(head)), None)
