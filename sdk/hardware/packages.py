"""The Python packages that the installer gives a device, and which version fits which system.

The rows of `TARGETS` and `BACKENDS` name these packages.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

# By `system_release`, then by a package's name: what replaces its usual `requirements` there.
_FOR_SYSTEM = {
    # Unpinned, pip picks bindings for the newest CUDA, whatever the board has.
    "JetPack 5": {"CUDA bindings": ("cuda-python==11.8.*",)},
    "JetPack 6": {"CUDA bindings": ("cuda-python==12.6.*",)},
    "JetPack 7": {"CUDA bindings": ("cuda-bindings==13.*",)},
}
# By the TensorFlow version that a libedgetpu was built for.
_FOR_LIBEDGETPU = {(2, 19): ("ai-edge-litert==2.0.2",)}

# By how the name of a file from the user starts: the distributions that must make way for it.
RIVALS = {
    # The CPU and GPU wheels fill the same folder.
    ("onnxruntime",): ("onnxruntime", "onnxruntime-gpu"),
    # These must match each other, so the choice is made afresh.
    ("libedgetpu", "tflite_runtime", "ai_edge_litert"): ("ai-edge-litert", "tflite-runtime"),
}


class Present(NamedTuple):
    """What a new environment has already, from the system or from the one that it replaces."""

    # Those of the packages' `modules` and `distributions` that were found.
    names: frozenset[str]
    numpy_major: int
    python: tuple[int, int]
    # The version of the accelerator's `Driver`, such as "16.0tf2.19.1-1".
    driver: str | None
    # From `system_release`.
    system: str | None


@dataclass(frozen=True)
class Package:
    name: str
    # What pip is asked for.
    requirements: tuple[str, ...]
    # Any one of these shows that the device has the package already.
    modules: tuple[str, ...] = ()
    distributions: tuple[str, ...] = ()
    # Apps have a build of their own, which these requirements would overwrite.
    agent_only: bool = False

    def is_in(self, present: Present) -> bool:
        return not present.names.isdisjoint((*self.modules, *self.distributions))

    def for_system(self, system: str | None) -> tuple[str, ...]:
        return _FOR_SYSTEM.get(system or "", {}).get(self.name, self.requirements)

    def for_agent(self, present: Present) -> tuple[str, ...]:
        return self.for_system(present.system)

    def for_app(self, present: Present) -> tuple[str, ...]:
        """Empty if an app should use the build that the system has."""
        return () if self.agent_only else self.for_agent(present)


class _LiteRt(Package):
    def for_agent(self, present: Present) -> tuple[str, ...]:
        is_too_old = present.python < (3, 9)
        return ("tflite-runtime", "numpy<2") if is_too_old else super().for_agent(present)


class _EdgeTpuLiteRt(_LiteRt):
    """The LiteRT that matches libedgetpu. Any other may crash when it loads the delegate."""

    def for_agent(self, present: Present) -> tuple[str, ...]:
        built_for = _tensorflow_of(present.driver)
        if built_for is not None and built_for <= (2, 14):
            return (f"tflite-runtime=={built_for[0]}.{built_for[1]}.*", "numpy<2")
        if built_for in _FOR_LIBEDGETPU and present.python >= (3, 9):
            return _FOR_LIBEDGETPU[built_for]
        return super().for_agent(present)

    def for_app(self, present: Present) -> tuple[str, ...]:
        is_corals_own = "tflite_runtime" in present.names and not _tensorflow_of(present.driver)
        return () if is_corals_own else self.for_agent(present)


def _tensorflow_of(libedgetpu: str | None) -> tuple[int, int] | None:
    match = re.search(r"tf(\d+)\.(\d+)", libedgetpu or "", re.IGNORECASE)
    return (int(match[1]), int(match[2])) if match else None


ONNXRUNTIME = Package("ONNX Runtime", ("onnxruntime>=1.16,!=1.21.0",), ("onnxruntime",))
LITERT = _LiteRt("LiteRT", ("ai-edge-litert",), ("tflite_runtime", "ai_edge_litert"))
EDGE_TPU_LITERT = _EdgeTpuLiteRt(LITERT.name, LITERT.requirements, LITERT.modules)
# Found by distribution, so that JetPack's own bindings count and a stray `cuda` folder does not.
CUDA_BINDINGS = Package(
    "CUDA bindings", ("cuda-python",), distributions=("cuda-python", "cuda-bindings", "pycuda")
)
