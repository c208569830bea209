"""Which runtimes a board gets, given what it has already."""

from __future__ import annotations

import importlib.util
import re
import sys
from importlib import metadata
from pathlib import Path
from typing import NamedTuple, Sequence

from agent.service.system import run
from sdk.errors import EdgeError
from sdk.hardware.accelerators import has_edge_tpu
from sdk.hardware.board import Board
from sdk.hardware.fixes import cuda_python_requirement

_ONNXRUNTIME = "onnxruntime>=1.16,!=1.21.0"
# By the TensorFlow version that a libedgetpu was built for.
_LITERT_FOR = {(2, 19): "ai-edge-litert==2.0.2"}

_RIVALS = {
    # The CPU and GPU wheels fill the same folder.
    ("onnxruntime",): ("onnxruntime", "onnxruntime-gpu"),
    # These must match each other, so the choice is made afresh.
    ("libedgetpu", "tflite_runtime", "ai_edge_litert"): ("ai-edge-litert", "tflite-runtime"),
}


class Present(NamedTuple):
    """What the new environment can import, from the system or from the one that it replaces."""

    modules: frozenset[str]
    numpy_major: int
    python: tuple[int, int]
    # The Debian package's version, such as "16.0tf2.19.1-1".
    libedgetpu: str | None


class Need(NamedTuple):
    purpose: str
    requirements: tuple[str, ...]


def choose_target(board: Board, root: Path = Path("/")) -> str:
    if board.kind == "jetson":
        return "jetson"
    return "coral" if board.kind == "coral" or has_edge_tpu(root) else "rpi"


def look_around() -> Present:
    names = ("onnxruntime", "tflite_runtime", "ai_edge_litert")
    importlib.invalidate_caches()
    modules = {name for name in names if importlib.util.find_spec(name)}
    # JetPack's own bindings count too; an unrelated folder named `cuda` does not.
    modules |= {"cuda" for name in ("cuda-python", "cuda-bindings", "pycuda") if _version(name)}
    numpy = int((_version("numpy") or "2").partition(".")[0])
    return Present(frozenset(modules), numpy, sys.version_info[:2], _libedgetpu())


def needs(target: str, board: Board, present: Present) -> list[Need]:
    """What to install. Never TensorRT or pycoral, and nothing over a runtime that is there."""
    found = []
    if "onnxruntime" not in present.modules:
        found.append(Need("ONNX Runtime", (_ONNXRUNTIME,)))
    if target == "jetson" and "cuda" not in present.modules:
        found.append(Need("CUDA bindings", (cuda_python_requirement(board),)))
    if target != "jetson" and not present.modules & {"tflite_runtime", "ai_edge_litert"}:
        found.append(Need("LiteRT", _litert(target, present)))
    return [Need(each.purpose, (*each.requirements, *numpy_limit(present))) for each in found]


def displaced_by(packages: Sequence[str]) -> list[str]:
    """What must leave the environment before these files come in."""
    names = [Path(package).name for package in packages]
    return [
        rival
        for start, rivals in _RIVALS.items()
        if any(name.startswith(start) for name in names)
        for rival in rivals
    ]


def app_requirements(target: str, board: Board, present: Present) -> tuple[str, ...]:
    if target == "jetson":  # No onnxruntime: the CPU one would overwrite the app's GPU one.
        return (cuda_python_requirement(board), *numpy_limit(present))
    if target == "coral" and "tflite_runtime" in present.modules and _built_for(present) is None:
        return (_ONNXRUNTIME, *numpy_limit(present))  # Coral's own comes from the system.
    return (_ONNXRUNTIME, *_litert(target, present))


def numpy_limit(present: Present) -> tuple[str, ...]:
    """The system's runtimes were built for its numpy, and crash with the next major version."""
    return ("numpy<2",) if present.numpy_major < 2 else ()


def _litert(target: str, present: Present) -> tuple[str, ...]:
    built_for = _built_for(present) if target == "coral" else None
    if built_for is not None and built_for <= (2, 14):
        return (f"tflite-runtime=={built_for[0]}.{built_for[1]}.*", "numpy<2")
    if present.python < (3, 9):
        return ("tflite-runtime", "numpy<2")
    return (_LITERT_FOR.get(built_for or (0, 0), "ai-edge-litert"),)


def _built_for(present: Present) -> tuple[int, int] | None:
    match = re.search(r"tf(\d+)\.(\d+)", present.libedgetpu or "", re.IGNORECASE)
    return (int(match[1]), int(match[2])) if match else None


def _libedgetpu() -> str | None:
    try:
        listed = run("dpkg-query", "-W", "-f", "${db:Status-Status} ${Version}\n", "libedgetpu1-*")
    except EdgeError:
        return None
    match = re.search(r"^installed (\S+)", listed, re.MULTILINE)
    return match[1] if match else None


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
