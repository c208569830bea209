"""The commands that install what a board lacks, for this very Python and this JetPack."""

from __future__ import annotations

import re
import shlex
import sys
from pathlib import Path

from sdk.base.text import one_line
from sdk.errors import BusyError, EdgeError, UnavailableError
from sdk.hardware.board import Board, system_release
from sdk.hardware.capability import Capability
from sdk.hardware.packages import CUDA_BINDINGS
from sdk.hardware.targets import JETSON

# PyPI's Arm wheel of onnxruntime-gpu needs CUDA 13, which these systems predate.
_NEED_JETSON_WHEELS = ("JetPack 4", "JetPack 5", "JetPack 6")


class FixableError(UnavailableError):
    """Something is missing or mismatched, and one command puts it right."""

    def __init__(self, reason: str, fix: str) -> None:
        super().__init__(reason, fix)
        self.reason, self.fix = reason, fix

    def __str__(self) -> str:
        return f"{self.reason} Run: {self.fix}"


def unavailable(
    runtime: str, provider: str, error: EdgeError, version: str | None, hardware: str | None = None
) -> Capability:
    """What a probe reports when it ends in `error`."""
    reason, fix = (error.reason, error.fix) if isinstance(error, FixableError) else (error, None)
    busy = isinstance(error, BusyError)
    return Capability(
        runtime, provider, False, version, hardware, busy=busy, reason=one_line(reason), fix=fix
    )


def pip(*arguments: str) -> str:
    words = [sys.executable, "-m", "pip", *arguments]
    if sys.platform == "win32":  # Its shell knows no single quotes.
        return " ".join(f'"{word}"' if re.search(r"[ <>!&]", word) else word for word in words)
    return shlex.join(words)


def install_tensorrt(board: Board, root: Path = Path("/")) -> str:
    if board.kind != JETSON.name:
        return pip("install", "tensorrt")
    packaged = sorted(root.glob("usr/lib/python3.*/dist-packages/tensorrt"))
    if not packaged:
        return "sudo apt install python3-libnvinfer"
    # JetPack has it, for one Python, and this environment does not see that Python's packages.
    python = f"/usr/bin/{packaged[-1].parent.parent.name}"
    folder = sys.prefix if sys.prefix != sys.base_prefix else ".venv"
    return shlex.join([python, "-m", "venv", "--system-site-packages", folder])


def install_cuda_python(board: Board) -> str:
    return pip("install", *CUDA_BINDINGS.for_system(system_release(board)))


def install_onnxruntime_gpu(board: Board) -> str:
    # Both wheels fill the same folder, so whichever is there must go first.
    remove = pip("uninstall", "-y", "onnxruntime", "onnxruntime-gpu")
    if system_release(board) in _NEED_JETSON_WHEELS:
        return (
            f"{remove} && {pip('install')} ./onnxruntime_gpu-*.whl"
            f"  # the wheel for JetPack {board.jetpack}, from Jetson AI Lab or the Jetson Zoo"
        )
    return f"{remove} && {pip('install', 'onnxruntime-gpu')}"


def install_gpu_provider(board: Board, provider: str) -> str | None:
    """Return None where the wheel would come from PyPI, whose Arm wheel lacks this provider."""
    from_pypi = system_release(board) not in _NEED_JETSON_WHEELS
    if provider == "tensorrt" and board.machine == "aarch64" and from_pypi:
        return None
    return install_onnxruntime_gpu(board)


def repair_tensorrt(board: Board, import_error: str) -> str:
    # JetPack 6's TensorRT links to the DLA compiler, which some system images leave out.
    if "libnvdla_compiler" in import_error and system_release(board) == "JetPack 6":
        return "sudo apt install --reinstall nvidia-l4t-dla-compiler && sudo ldconfig"
    return reach_gpu(board)


def install_gpu_libraries(provider: str) -> str:
    """For a computer that is not a Jetson."""
    packages = ["onnxruntime-gpu[cuda,cudnn]", *(["tensorrt"] if provider == "tensorrt" else [])]
    return f"{pip('install', *packages)}  # then add their library folders to LD_LIBRARY_PATH"


def reach_gpu(board: Board) -> str:
    if board.kind == JETSON.name:
        return 'sudo apt install nvidia-jetpack && sudo usermod -aG video,render "$USER"'
    return "nvidia-smi  # it must list a GPU; if it does not, install the NVIDIA driver"
