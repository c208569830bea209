"""Stand-ins for a Jetson's TensorRT, CUDA bindings and GPU build of ONNX Runtime.

They compute real answers, with ONNX Runtime on the CPU, and raise `Misuse` at a call in the wrong
order, size, type or thread. They prove nothing about a real engine's speed or rounding.
"""

import os
from pathlib import Path

_HERE = Path(__file__).resolve().parent
VERSIONS = {"8.5": "8.5.2.2", "8.6": "8.6.1", "10.3": "10.3.0", "11": "11.4.0.106"}
_CUDA = {
    "cuda-python": ["cuda_python"],
    "cuda-python-11": ["cuda_python_11"],
    "pycuda": ["pycuda_site"],
    # The computer's own bindings and GPU, under the TensorRT double.
    "real": [],
}


def environment(
    version="10.3",
    cuda="cuda-python",
    *,
    gpu="Orin",
    gpu_bytes=8 << 30,
    ort_providers=False,
    favour_fp16=True,
):
    """Variables that turn a new process into a Jetson. Add them to its environment.

    `ort_providers` gives ONNX Runtime its CUDA and TensorRT providers. `favour_fp16` makes a native
    fp16 engine win any race, by slowing every other engine and every ONNX Runtime session (except
    in the host's own tools, which may share the environment). `gpu=None` is a board without one.
    """
    folders = ["common", "tensorrt_site", "board_ort", *_CUDA[cuda]]
    paths = [*(str(_HERE / folder) for folder in folders), os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "DOUBLE_TENSORRT": VERSIONS[version],
        "DOUBLE_REAL_CUDA": "1" if cuda == "real" else "",
        "DOUBLE_GPU": gpu or "",
        "DOUBLE_GPU_BYTES": str(gpu_bytes),
        "DOUBLE_ORT_PROVIDERS": "1" if ort_providers else "",
        "DOUBLE_FAVOUR_FP16": "1" if favour_fp16 else "",
    }
