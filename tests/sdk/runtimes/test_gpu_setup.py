"""What edgeship does with the versions and faults of a Jetson's GPU libraries."""

from types import SimpleNamespace

import onnxruntime
import pytest

from sdk.errors import BusyError, InferenceError, UnavailableError
from sdk.hardware.board import Board
from sdk.runtimes.ort import session
from sdk.runtimes.tensorrt import library
from sdk.runtimes.tensorrt.cuda_drivers import PyCuda


def jetson(jetpack):
    return Board(kind="jetson", jetpack=jetpack, machine="aarch64")


@pytest.mark.parametrize(
    ("jetpack", "missing", "fix"),
    [
        ("6.2", "libnvdla_compiler.so", "nvidia-l4t-dla-compiler"),
        ("6.2", "libnvinfer.so.10", "nvidia-jetpack"),
        ("5.1", "libnvdla_compiler.so", "nvidia-jetpack"),
    ],
)
def test_the_fix_names_what_tensorrt_lacks(tmp_path, monkeypatch, jetpack, missing, fix):
    (tmp_path / "tensorrt.py").write_text(f"raise ImportError('{missing}: cannot open')")
    monkeypatch.syspath_prepend(str(tmp_path))
    monkeypatch.setattr(library, "read_board", lambda: jetson(jetpack))
    with pytest.raises(UnavailableError, match=f"{missing}.*Run: .*{fix}"):
        library.load_library()


@pytest.mark.parametrize(
    ("jetpack", "version", "offered", "provider", "message"),
    [
        ("7.0", "1.32.0", "cuda", "tensorrt", r"has no tensorrt provider\.$"),
        ("7.0", "1.32.0", "cpu", "cuda", "Run: .*install onnxruntime-gpu"),
        ("6.2", "1.23.2", "cpu", "tensorrt", "Run: .*the wheel for JetPack 6.2"),
        ("5.1", "1.12.1", "tensorrt", "tensorrt", "1.15 or later.*the wheel for JetPack 5.1"),
    ],
)
def test_a_provider_gets_only_a_fix_that_brings_it(
    monkeypatch, jetpack, version, offered, provider, message
):
    monkeypatch.setattr(session, "read_board", lambda: jetson(jetpack))
    providers = [session.PROVIDERS[offered]]
    ort = SimpleNamespace(__version__=version, get_available_providers=lambda: providers)
    with pytest.raises(UnavailableError, match=message):
        session.require_provider(ort, provider)


def test_an_old_onnx_runtime_does_not_retry_without_our_options():
    attempts = []

    class OldSession(onnxruntime.InferenceSession):
        def __init__(self, *arguments, enable_fallback, **options):
            super().__init__(*arguments, **options)

        def _create_inference_session(self, providers, *rest):
            self._fallback_providers = ["CUDAExecutionProvider"]
            attempts.append(providers)
            raise RuntimeError("CUDA failure 2: out of memory")

    ort = SimpleNamespace(InferenceSession=OldSession)
    with pytest.raises(RuntimeError, match="out of memory"):
        session.open_session(ort, b"model", None, [("cuda", {"use_tf32": "0"})])
    assert attempts == [[("CUDAExecutionProvider", {"use_tf32": "0"})]]


@pytest.mark.parametrize(
    ("words", "error"),
    [("CUDA-capable device(s) is/are busy or unavailable", BusyError), ("unknown", InferenceError)],
)
def test_pycuda_reports_a_gpu_that_another_process_holds_as_busy(words, error):
    def refuse():
        raise ValueError(f"cuInit failed: {words}")

    with pytest.raises(error):
        PyCuda(SimpleNamespace(init=refuse, Error=ValueError, MemoryError=MemoryError))
