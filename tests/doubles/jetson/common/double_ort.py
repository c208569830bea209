"""Makes ONNX Runtime a board's: slow, and with GPU providers that compute on the CPU."""

import json
import os
import sys
from contextlib import nullcontext
from pathlib import Path

import double_gpu
import double_onnx

CPU, CUDA, TENSORRT = (f"{name}ExecutionProvider" for name in ("CPU", "CUDA", "Tensorrt"))
OPTIONS = {
    CPU: set(),
    CUDA: {"arena_extend_strategy", "use_tf32"},
    TENSORRT: {
        "trt_max_workspace_size",
        "trt_engine_cache_path",
        *(f"trt_{name}_enable" for name in ("fp16", "int8", "engine_cache", "timing_cache")),
        *(f"trt_profile_{bound}_shapes" for bound in ("min", "opt", "max")),
    },
}
_CPU_ONLY = {"Det", "Unique"}


def install(ort):
    offered = [TENSORRT, CUDA, CPU] if os.environ["DOUBLE_ORT_PROVIDERS"] else [CPU]

    class InferenceSession(ort.InferenceSession):
        def __init__(self, path_or_bytes, sess_options=None, providers=None, **options):
            asked = dict((p, {}) if isinstance(p, str) else p for p in providers or [CPU])
            for provider, values in asked.items():
                double_gpu.require(set(values) <= OPTIONS[provider], f"no such option: {values}")
            # Like the real one, it goes to the CPU without a word.
            usable = offered if double_gpu.NAME else [CPU]
            self._chain = [name for name in dict.fromkeys([*asked, CPU]) if name in usable]
            self.uses_tf32 = os.environ.get("NVIDIA_TF32_OVERRIDE") != "0" and (
                TENSORRT in asked or asked.get(CUDA, {}).get("use_tf32") != "0"
            )
            super().__init__(path_or_bytes, sess_options, [CPU], **options)
            if self._chain[0] == TENSORRT and "trt_engine_cache_path" in asked[TENSORRT]:
                _use_cache(path_or_bytes, asked[TENSORRT])

        def get_providers(self):
            return list(self._chain)

        def run(self, output_names, input_feed, run_options=None):
            with nullcontext() if "host_tools" in sys.modules else double_gpu.handicap():
                return super().run(output_names, input_feed, run_options)

        def end_profiling(self):
            path = Path(super().end_profiling())
            path.write_text(json.dumps(_placed(json.loads(path.read_text()), self._chain[0])))
            return str(path)

    ort.InferenceSession = InferenceSession
    ort.get_available_providers = lambda: list(offered)


def _use_cache(path, options):
    engine = Path(options["trt_engine_cache_path"]) / "TensorrtExecutionProvider_sm87.engine"
    nodes = double_onnx.Graph(Path(path).read_bytes()).nodes
    content = f"{os.environ['DOUBLE_TENSORRT']} {len(nodes)}"
    if not engine.exists():
        engine.write_text(content)
    elif engine.read_text() != content:
        raise RuntimeError("TensorRT EP could not deserialize engine from cache")


def _placed(events, provider):
    for event in events:
        details = event.get("args", {})
        cast = event["name"].startswith("InsertedPrecisionFreeCast")
        if "provider" in details and details["op_name"] not in _CPU_ONLY and not cast:
            details["provider"] = provider
            if provider == TENSORRT:
                event["name"] = "TRTKernel_0_kernel_time"
    return events
