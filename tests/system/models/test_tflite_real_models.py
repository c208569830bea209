"""Real models as all-integer TFLite, on ai-edge-litert and on the older tflite-runtime."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from uv import find_uv_bin

from benchmarks.models import EXAMPLES, MODELS
from host_tools.builder.options import BuildOptions
from host_tools.builder.pipeline import build_files
from host_tools.converters.edgetpu.check import unmapped_operators
from host_tools.converters.tflite.graph import Graph
from sdk.base.process import Child
from sdk.runtimes.backends import open_runner, probe
from sdk.runtimes.runner import RunnerConfig
from tests.doubles.coral import app
from tests.host_tools.converters.tflite_models import snr_db
from tests.tools import CACHE, missing

pytestmark = pytest.mark.full
ROWS = 32


def tflite_runtime(numpy, monkeypatch):
    """A child process whose only runtime is tflite-runtime 2.14."""
    folder = CACHE / f"tflite-runtime-2.14-numpy-{numpy}"
    python = folder / "bin" / "python"
    packages = ["tflite-runtime==2.14.0", f"numpy=={numpy}", "msgspec"]
    # Its last wheels are for Python 3.11.
    base = sys.executable if sys.version_info < (3, 12) else shutil.which("python3.11")
    for arguments in (
        ["venv", "--allow-existing", "--python", base or missing("python3.11"), folder],
        ["pip", "install", "--python", python, *packages],
    ):
        subprocess.run([find_uv_bin(), "--quiet", *arguments], check=True)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", str(python))
        return Child()


@pytest.mark.parametrize("name", ["example", "ppocr-cls", "resnet18"])
def test_a_real_model_is_all_integer_and_right_on_both_runtimes(name, tmp_path, monkeypatch):
    if name == "example":
        model, samples, shapes = EXAMPLES / "fashion.onnx", EXAMPLES / "fashion.npz", {}
    else:
        workload = MODELS[name]()
        model, samples, shapes = workload.path, workload.samples, workload.shapes
    options = BuildOptions(samples=samples, shapes=shapes, variants=["tflite-int8"])
    manifest = build_files(model, options, tmp_path, target="coral")
    variant, interface = manifest.variant("tflite-int8"), manifest.interface
    print(name, variant.accuracy)
    assert variant.accuracy.verdict == "passed"

    path = tmp_path / variant.file.sha256
    graph = Graph(path)
    assert {graph.dtype(index) for index in range(len(graph.tensors))} == {"int8", "int32"}
    assert unmapped_operators(path) == []

    config = RunnerConfig(
        path=str(path),
        runtime="litert",
        provider="cpu",
        threads=1,
        inputs=interface.inputs,
        outputs=interface.outputs,
        input_bindings=variant.input_bindings,
        output_bindings=variant.output_bindings,
    )
    (given,), (scores,) = interface.inputs, interface.outputs
    with np.load(samples) as arrays:
        feeds = [{given.name: row[None].astype(given.dtype)} for row in arrays[given.name][-ROWS:]]
    original = open_runner(
        RunnerConfig(path=str(model), runtime="onnxruntime", provider="cpu", threads=1)
    )
    expected = np.concatenate([original.run(row)[scores.name] for row in feeds])
    with Child() as new, tflite_runtime("1.26.4", monkeypatch) as old:
        assert old.call(probe, "litert", "cpu", timeout=120).version == "2.14.0"
        for child in (new, old):
            rows = [child.call(app.infer, config, row, timeout=120)[scores.name] for row in feeds]
            found = np.concatenate(rows)
            agreement = np.mean(found.argmax(axis=1) == expected.argmax(axis=1))
            print(f"{snr_db(expected, found):.1f} dB, {agreement:.0%} agree")
            # No more than one bit worse than on the samples that the build judged.
            assert snr_db(expected, found) > variant.accuracy.snr_db - 6
            assert agreement >= 0.85


def test_tflite_runtime_with_numpy_2_is_unavailable_with_its_fix(monkeypatch):
    with tflite_runtime("2.2.6", monkeypatch) as child:
        found = child.call(probe, "litert", "cpu", timeout=120)
    assert not found.available and found.fix.endswith("pip install 'numpy<2'")
