"""The Python packages that a device needs, and which version fits which system.

The installer, the command that it prints for apps, the doctor's fixes and the manual all follow
these tables. The rows of `TARGETS` and `BACKENDS` name the packages.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Mapping, NamedTuple, Tuple

from sdk.hardware.accelerators import Driver

# A major and a minor version.
Release = Tuple[int, int]


@dataclass(frozen=True)
class System:
    """A supported operating system: the versions that it comes with, and what fits them."""

    python: Release
    glibc: Release
    numpy: str
    # By a package's name, what replaces its usual `requirements` on this system.
    pins: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # Its lower power modes take cores offline.
    switches_cores_off: bool = False


# The keys are what `system_release` returns. Without a pin, pip would pick the bindings for the
# newest CUDA, whatever the board has.
SYSTEMS = {
    "JetPack 5": System(
        python=(3, 8),
        glibc=(2, 31),
        numpy="1.17.4",
        # TensorRT 8.5 uses `numpy.bool`, which numpy 1.24 removed.
        pins={"CUDA bindings": ("cuda-python==11.8.*",), "numpy": ("numpy<1.24",)},
        switches_cores_off=True,
    ),
    "JetPack 6": System(
        python=(3, 10),
        glibc=(2, 35),
        numpy="1.21.5",
        pins={"CUDA bindings": ("cuda-python==12.6.*",)},
        switches_cores_off=True,
    ),
    "JetPack 7": System(
        python=(3, 12),
        glibc=(2, 39),
        numpy="1.26.4",
        pins={"CUDA bindings": ("cuda-bindings==13.*",)},
        switches_cores_off=True,
    ),
    "Pi OS Bookworm": System(python=(3, 11), glibc=(2, 36), numpy="1.24.2"),
    "Pi OS Trixie": System(python=(3, 13), glibc=(2, 41), numpy="2.2.4"),
}


class Pairing(NamedTuple):
    """A LiteRT that works with some builds of libedgetpu. Any other may crash on the delegate."""

    # Each of these three is a first and a last release.
    built_for_tensorflow: tuple[Release, Release]
    tflite_runtime: tuple[Release, Release]
    # The Pythons for which PyPI has wheels of `requirements`.
    pythons: tuple[Release, Release]
    requirements: tuple[str, ...]
    # The build of libedgetpu to get, by its TensorFlow release.
    recommended: Release
    takes_ai_edge_litert: bool = False


# Oldest first. A libedgetpu that is not listed needs the tflite-runtime of its own TensorFlow
# version, which PyPI does not have.
PAIRINGS = (
    Pairing(
        built_for_tensorflow=((2, 5), (2, 11)),
        tflite_runtime=((2, 5), (2, 11)),
        pythons=((3, 8), (3, 9)),
        requirements=("tflite-runtime<2.12", "numpy<2"),
        recommended=(2, 5),
    ),
    Pairing(
        built_for_tensorflow=((2, 12), (2, 14)),
        tflite_runtime=((2, 12), (2, 15)),
        pythons=((3, 8), (3, 11)),
        requirements=("tflite-runtime>=2.13,<2.15", "numpy<2"),
        recommended=(2, 13),
    ),
    Pairing(
        built_for_tensorflow=((2, 19), (2, 19)),
        tflite_runtime=((2, 19), (2, 19)),
        pythons=((3, 9), (3, 14)),
        # These are the releases that users report with a real Edge TPU.
        requirements=("ai-edge-litert>=2.0.2,<2.4",),
        recommended=(2, 19),
        takes_ai_edge_litert=True,
    ),
)

LIBEDGETPU = Driver(
    "libedgetpu",
    package="libedgetpu1-std",
    pattern="libedgetpu1-*",
    advice="Enrol again with --package libedgetpu1-std_*.deb, which also gets the LiteRT that "
    "fits it.",
)
LITERT_DISTRIBUTIONS = ("ai-edge-litert", "tflite-runtime")
# The CPU and GPU wheels fill the same folder.
ONNXRUNTIME_DISTRIBUTIONS = ("onnxruntime", "onnxruntime-gpu")
# By how the name of a file from the user starts: the distributions that must make way for it.
RIVALS = {
    ("onnxruntime",): ONNXRUNTIME_DISTRIBUTIONS,
    # These must match each other, so the choice is made afresh.
    ("libedgetpu", "tflite_runtime", "ai_edge_litert"): LITERT_DISTRIBUTIONS,
}


class Present(NamedTuple):
    """What an environment has already, from the system or from the one that it replaces."""

    python: Release
    # From `system_release`.
    system: str | None = None
    # The installed distributions that matter here, with their versions.
    versions: Mapping[str, str] = {}
    # Those of the packages' `modules` that can be imported.
    modules: frozenset[str] = frozenset()
    # The version of the accelerator's `Driver`, such as "16.0tf2.19.1-1".
    driver: str | None = None
    has_cores_offline: bool = False


@dataclass(frozen=True)
class Package:
    name: str
    # What pip is asked for. The first names the package itself.
    requirements: tuple[str, ...]
    # Any one of these shows that the device has the package already.
    modules: tuple[str, ...] = ()
    distributions: tuple[str, ...] = ()
    # Apps have a build of their own, which these requirements would overwrite.
    agent_only: bool = False
    # It only adds a candidate to the race, so a device does without it if it cannot be had.
    is_optional: bool = False
    # The disk that an optional package takes while it is being installed.
    megabytes: int = 0

    def is_in(self, present: Present) -> bool:
        return bool(
            present.modules & {*self.modules} or present.versions.keys() & {*self.distributions}
        )

    def for_agent(self, present: Present) -> tuple[str, ...]:
        system = SYSTEMS.get(present.system or "")
        return system.pins.get(self.name, self.requirements) if system else self.requirements

    def for_app(self, present: Present) -> tuple[str, ...]:
        """Empty if an app should use the build that the system has."""
        return () if self.agent_only else self.for_agent(present)

    def pip_arguments(self, present: Present) -> tuple[str, ...]:
        """What follows `pip install`."""
        if self.is_optional:
            return (*WHEEL_ALONE, *self.for_agent(present))
        return with_numpy_limit(self.for_agent(present), present)


# The optional runtimes need only numpy. What else they ask for, such as ncnn's OpenCV, would hide
# the system's own. To compile one on a board would take hours.
WHEEL_ALONE = ("--no-deps", "--only-binary=:all:")


class _OnnxRuntime(Package):
    def is_in(self, present: Present) -> bool:
        """A CPU wheel that may abort does not count, so that an upgrade replaces it."""
        version = present.versions.get("onnxruntime")
        if version and "onnxruntime-gpu" not in present.versions and _may_lose_cores(present):
            return not aborts_with_cores_offline(version)
        return super().is_in(present)

    def for_agent(self, present: Present) -> tuple[str, ...]:
        if not _may_lose_cores(present):
            return super().for_agent(present)
        if present.python >= (3, 11):
            return ("onnxruntime>=1.28",)
        return ("onnxruntime>=1.16,<1.19", "numpy<2")


class _LiteRt(Package):
    def for_agent(self, present: Present) -> tuple[str, ...]:
        is_too_old = present.python < (3, 9)
        return ("tflite-runtime", "numpy<2") if is_too_old else super().for_agent(present)


class _EdgeTpuLiteRt(Package):
    def for_agent(self, present: Present) -> tuple[str, ...]:
        """Where PyPI has none that fits libedgetpu, it gives one that still serves the CPU."""
        return (installable_pairing(present) or newest_pairing(present.python)).requirements

    def for_app(self, present: Present) -> tuple[str, ...]:
        is_corals_own = "tflite_runtime" in present.modules and not installable_pairing(present)
        return () if is_corals_own else self.for_agent(present)


ONNXRUNTIME = _OnnxRuntime(
    "ONNX Runtime", ("onnxruntime>=1.16,!=1.21.0",), ("onnxruntime",), ONNXRUNTIME_DISTRIBUTIONS
)
LITERT = _LiteRt(
    "LiteRT", ("ai-edge-litert",), ("tflite_runtime", "ai_edge_litert"), LITERT_DISTRIBUTIONS
)
EDGE_TPU_LITERT = _EdgeTpuLiteRt(
    LITERT.name, LITERT.requirements, LITERT.modules, LITERT_DISTRIBUTIONS
)
# Found by distribution, so that JetPack's own bindings count and a stray `cuda` folder does not.
CUDA_BINDINGS = Package(
    "CUDA bindings", ("cuda-python",), distributions=("cuda-python", "cuda-bindings", "pycuda")
)
OPENVINO = Package(
    "OpenVINO", ("openvino>=2024.4",), ("openvino",), is_optional=True, megabytes=250
)
NCNN = Package("ncnn", ("ncnn>=1.0.20260526",), ("ncnn",), is_optional=True, megabytes=30)
_NUMPY_1 = Package("numpy", ("numpy<2",))


def with_numpy_limit(arguments: tuple[str, ...], present: Present) -> tuple[str, ...]:
    """Keep pip from bringing numpy 2, which breaks camera and CUDA packages built for numpy 1."""
    if _release(present.versions.get("numpy", "2.0")) >= (2, 0):
        return tuple(dict.fromkeys(arguments))
    others = (each for each in arguments if each not in _NUMPY_1.requirements)
    # A system's own limit has no wheels for the newest Pythons, which cannot see its packages.
    limit = _NUMPY_1.for_agent(present) if present.python < (3, 12) else _NUMPY_1.requirements
    return tuple(dict.fromkeys((*others, *limit)))


def aborts_with_cores_offline(onnxruntime_version: str) -> bool:
    """On Arm, these releases index a table of the online cores by the numbers of all cores."""
    return (1, 19) <= _release(onnxruntime_version) <= (1, 27)


def tensorflow_of(libedgetpu: str) -> Release:
    """The release that it was built for. Google's own build does not say, and is for 2.5."""
    return _release(libedgetpu.lower().partition("tf")[2] or "2.5")


def installable_pairing(present: Present) -> Pairing | None:
    """The pairing for the installed libedgetpu, if PyPI has its LiteRT for this Python."""
    pairing = find_pairing(present.driver) if present.driver else None
    return pairing if pairing and _within(present.python, pairing.pythons) else None


def newest_pairing(python: Release) -> Pairing:
    return next(each for each in reversed(PAIRINGS) if python >= each.pythons[0])


def find_pairing(libedgetpu: str) -> Pairing | None:
    built_for = tensorflow_of(libedgetpu)
    return next((each for each in PAIRINGS if _within(built_for, each.built_for_tensorflow)), None)


def fits_libedgetpu(libedgetpu: str, distribution: str, version: str) -> bool:
    """Whether that version of ai-edge-litert or tflite-runtime can use that libedgetpu."""
    pairing = find_pairing(libedgetpu)
    if distribution == "ai-edge-litert":
        # A build that is newer than the table has only this package to go with it.
        is_newer = tensorflow_of(libedgetpu) > PAIRINGS[-1].built_for_tensorflow[1]
        return pairing.takes_ai_edge_litert if pairing else is_newer
    if pairing:
        return _within(_release(version), pairing.tflite_runtime)
    return _release(version) == tensorflow_of(libedgetpu)


def _may_lose_cores(present: Present) -> bool:
    system = SYSTEMS.get(present.system or "")
    return present.has_cores_offline or bool(system and system.switches_cores_off)


def _within(release: Release, span: tuple[Release, Release]) -> bool:
    return span[0] <= release <= span[1]


def _release(version: str) -> Release:
    match = re.match(r"(\d+)\.(\d+)", version)
    return (int(match[1]), int(match[2])) if match else (0, 0)
