"""The commands that install what a board lacks, for this very Python and this JetPack."""

from __future__ import annotations

import re
import shlex
import sys
from pathlib import Path

from sdk.base.text import one_line
from sdk.errors import BusyError, EdgeError, UnavailableError
from sdk.hardware.board import Board, read_board, system_release
from sdk.hardware.capability import Capability
from sdk.hardware.installed import find_present
from sdk.hardware.packages import (
    CUDA_BINDINGS,
    EDGE_TPU_LITERT,
    LIBEDGETPU,
    LITERT,
    LITERT_DISTRIBUTIONS,
    ONNXRUNTIME_DISTRIBUTIONS,
    Package,
    Present,
    find_pairing,
    installable_pairing,
    newest_pairing,
    tensorflow_of,
    with_numpy_limit,
)
from sdk.hardware.targets import JETSON

# PyPI's Arm wheel of onnxruntime-gpu needs CUDA 13, which these systems predate.
_NEED_JETSON_WHEELS = ("JetPack 4", "JetPack 5", "JetPack 6")
_COMMUNITY = "https://github.com/feranick"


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
    """Return a pip command for the user to run, limited so that it cannot bring in numpy 2."""
    if arguments[0] == "install" and "--no-deps" not in arguments:
        arguments = with_numpy_limit(arguments, find_present(read_board()))
    words = [sys.executable, "-m", "pip", *arguments]
    if sys.platform == "win32":  # Its shell knows no single quotes.
        return " ".join(f'"{word}"' if re.search(r"[ <>!&]", word) else word for word in words)
    return shlex.join(words)


def install(package: Package) -> str:
    return pip("install", *package.pip_arguments(_present()))


def reinstall(package: Package) -> str:
    """Without --no-deps, pip would also reinstall numpy, at its newest version."""
    if package.is_optional:
        return pip("install", "--force-reinstall", *package.pip_arguments(_present()))
    itself = package.for_agent(_present())[0]
    return f"{pip('install', '--force-reinstall', '--no-deps', itself)} && {install(package)}"


def fitting_litert() -> Package:
    return EDGE_TPU_LITERT if LIBEDGETPU.installed_version() else LITERT


def match_libedgetpu(present: Present) -> str:
    """Replace LiteRT if one fits this libedgetpu and this Python, or else replace libedgetpu."""
    libedgetpu, remove = present.driver or "", pip("uninstall", "-y", *LITERT_DISTRIBUTIONS)
    if installable_pairing(present):
        return f"{remove} && {pip('install', *EDGE_TPU_LITERT.pip_arguments(present))}"
    # The maker of these builds of libedgetpu also has tflite-runtime wheels for these Pythons.
    if find_pairing(libedgetpu) is None and (3, 9) <= present.python <= (3, 12):
        wheel = "tflite_runtime-{}.{}.*-cp{}{}-*.whl"
        wheel = wheel.format(*tensorflow_of(libedgetpu), *present.python)
        return f"{remove} && {pip('install')} ./{wheel}  # from {_COMMUNITY}/TFlite-builds/releases"
    newest = newest_pairing(present.python)
    major, minor = newest.recommended
    return (
        f"sudo apt install ./{LIBEDGETPU.package}_16.0tf{major}.{minor}.*.deb && {remove} && "
        f"{pip('install', *newest.requirements)}  # the .deb is at {_COMMUNITY}/libedgetpu/releases"
    )


def _present() -> Present:
    return find_present(read_board(), driver=LIBEDGETPU)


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
    return pip("install", *CUDA_BINDINGS.for_agent(find_present(board)))


def install_onnxruntime_gpu(board: Board) -> str:
    # Both wheels fill the same folder, so whichever is there must go first.
    remove = pip("uninstall", "-y", *ONNXRUNTIME_DISTRIBUTIONS)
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
    """Return the command that installs the GPU libraries on a computer that is not a Jetson."""
    packages = ["onnxruntime-gpu[cuda,cudnn]", *(["tensorrt"] if provider == "tensorrt" else [])]
    return f"{pip('install', *packages)}  # then add their library folders to LD_LIBRARY_PATH"


def reach_gpu(board: Board) -> str:
    if board.kind == JETSON.name:
        return 'sudo apt install nvidia-jetpack && sudo usermod -aG video,render "$USER"'
    return "nvidia-smi  # it must list a GPU; if it does not, install the NVIDIA driver"
