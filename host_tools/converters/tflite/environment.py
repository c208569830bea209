"""The converter's own Python environment: onnx2tf pins versions that conflict with the host's."""

import os
import sys
from pathlib import Path
from typing import Literal

from host_tools.converters.tflite.availability import require_converter_wheels
from host_tools.converters.tools import Tool, run_program
from sdk.base.progress import Progress
from sdk.errors import ConversionError

_CONVERTER = "onnx2tf==2.6.9"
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
_PYTHON = "Scripts/python.exe" if os.name == "nt" else "bin/python"
_WORKER = Path(__file__).with_name("worker.py")


def converter_python(progress: Progress) -> Path:
    """Return the environment's interpreter. The first call on a computer installs it."""
    return ONNX2TF.find_program(progress)


def run_worker(
    job: Literal["convert", "quantize"], source: Path, result: Path, progress: Progress
) -> None:
    """Run one job of `worker.py`. If it fails, raise its last line of output."""
    command = (converter_python(progress), "-s", "-P", _WORKER, job, source, result)
    environment = {name: text for name, text in os.environ.items() if not name.startswith("PYTHON")}
    environment.update(ORT_DISABLE_TELEMETRY="1", PYTHONHASHSEED="0", PYTHONUTF8="1")
    if problem := run_program(command, environment=environment, last_lines=1):
        raise ConversionError(f"The TFLite converter could not {job} the model: {problem}")


def _steps(folder: Path) -> dict[str, list[str]]:
    require_converter_wheels()
    # Given a version in place of a path, uv downloads an interpreter if it finds none.
    base = sys.executable if sys.version_info[:2] <= _NEWEST_PYTHON_WITH_WHEELS else "3.12"
    install = ["pip", "install", "--python", str(folder / _PYTHON), "--only-binary", ":all:"]
    return {
        "making its environment": ["venv", "--relocatable", "--python", base, str(folder)],
        "installing its libraries, 270 MB": [*install, *_REQUIREMENTS],
        # It asks for Python 3.12, and is pure Python that runs on 3.11 as well.
        "installing onnx2tf": [*install, "--no-deps", "--python-version", "3.12", _CONVERTER],
    }


ONNX2TF = Tool(
    "TFLite", _CONVERTER, _PYTHON, _steps, (_REQUIREMENTS, sys.base_prefix, sys.version_info[:2])
)
