"""The converter's own Python environment: onnx2tf pins versions that conflict with the host's.

It is built under a temporary name and renamed when complete. So two makers need no lock, and an
interrupted one leaves nothing that could be taken for a finished environment.
"""

import contextlib
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from host_tools.base.paths import user_cache
from host_tools.converters.base import NotApplicableError
from host_tools.converters.tflite.availability import missing_extra, require_converter_wheels
from sdk.base.progress import Progress
from sdk.base.text import one_line
from sdk.errors import ConversionError

CONVERTER = "onnx2tf==2.6.9"
# What the converter's flatbuffer backend imports: about half of what it declares.
_REQUIREMENTS = (
    "ai-edge-litert==2.1.2",
    "flatbuffers==25.12.19",
    "ml-dtypes==0.5.4",
    "numpy==2.2.6",
    "onnx==1.20.1",
    "onnxruntime==1.26.0",
    "protobuf==7.35.1",
    "psutil==7.2.2",
    "sne4onnx==2.0.1",
    "sng4onnx==2.0.1",
    "tqdm==4.67.1",
)
_NEWEST_PYTHON_WITH_WHEELS = (3, 13)
_STEP_SECONDS = 1800
_ABANDONED_SECONDS = 4 * _STEP_SECONDS
_WORKER = Path(__file__).with_name("worker.py")


def converter_python(progress: Progress) -> Path:
    """The environment's interpreter. The first call on a computer downloads and makes it."""
    folder = _folder()
    if _python(folder).exists():
        return _python(folder)
    require_converter_wheels()
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(folder.parent)
        with tempfile.TemporaryDirectory(prefix="making-", dir=folder.parent) as scratch:
            made = Path(scratch) / "environment"
            _make(made, progress)
            if folder.exists() and not _python(folder).exists():  # Its Python was uninstalled.
                shutil.rmtree(folder)
            made.rename(folder)
    except OSError as cause:
        if not _python(folder).exists():  # Otherwise another maker was quicker.
            raise NotApplicableError(
                f"The TFLite converter cannot be set up: {cause.strerror}. Free some space in "
                "the user's cache folder, or choose another with EDGE_CACHE."
            ) from cause
    return _python(folder)


def run_worker(
    job: Literal["convert", "quantize"], source: Path, result: Path, progress: Progress
) -> None:
    """Run one job of `worker.py`, or raise the last thing that it said."""
    command = (converter_python(progress), "-s", "-P", _WORKER, job, source, result)
    environment = {name: text for name, text in os.environ.items() if not name.startswith("PYTHON")}
    environment.update(ORT_DISABLE_TELEMETRY="1", PYTHONHASHSEED="0", PYTHONUTF8="1")
    if problem := _run(command, environment=environment, last_lines=1):
        raise ConversionError(f"The TFLite converter could not {job} the model: {problem}")


def _folder() -> Path:
    recipe = repr((CONVERTER, _REQUIREMENTS, sys.base_prefix, sys.version_info[:2]))
    digest = hashlib.sha256(recipe.encode()).hexdigest()[:12]
    return user_cache() / "tflite-converter" / digest


def _python(folder: Path) -> Path:
    return folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def _make(folder: Path, progress: Progress) -> None:
    try:
        from uv import find_uv_bin
    except ImportError as cause:
        raise missing_extra() from cause
    # Given a version in place of a path, uv downloads an interpreter if it finds none.
    base = sys.executable if sys.version_info[:2] <= _NEWEST_PYTHON_WITH_WHEELS else "3.12"
    install = ["pip", "install", "--python", str(_python(folder)), "--only-binary", ":all:"]
    steps = {
        "making its environment": ["venv", "--relocatable", "--python", base, str(folder)],
        "installing its libraries, 270 MB": [*install, *_REQUIREMENTS],
        # It asks for Python 3.12, and is pure Python that runs on 3.11 as well.
        "installing onnx2tf": [*install, "--no-deps", "--python-version", "3.12", CONVERTER],
    }
    for step, arguments in steps.items():
        progress(f"Setting up the TFLite converter, once: {step}")
        # Away from the working folder, where the user's own project may configure uv.
        if problem := _run([find_uv_bin(), "--quiet", *arguments], folder=folder.parent):
            raise NotApplicableError(
                "The TFLite converter could not be set up. Check the network, or name your "
                f"package mirror in UV_DEFAULT_INDEX, and try again. uv said: {problem}"
            )


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob("making-*"):
        with contextlib.suppress(OSError):
            if time.time() - folder.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(folder)


def _run(
    command: Sequence[str | Path],
    *,
    environment: dict[str, str] | None = None,
    folder: Path | None = None,
    last_lines: int = 4,
) -> str | None:
    """What went wrong, if anything did."""
    try:
        done = subprocess.run(
            command,
            env=environment,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_STEP_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"it did not finish within {_STEP_SECONDS} s"
    if done.returncode == 0:
        return None
    if done.returncode < 0:
        return f"it crashed with signal {-done.returncode}"
    said = done.stderr.decode(errors="replace").strip().splitlines()[-last_lines:]
    return one_line(" ".join(said)) or f"exit status {done.returncode}"
