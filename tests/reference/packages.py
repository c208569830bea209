"""Renders packages.md from the tables that the installer follows."""

from agent.service.runtimes import OPTIONAL, packages_for
from sdk.hardware.packages import (
    EDGE_TPU_LITERT,
    PAIRINGS,
    SYSTEMS,
    WHEEL_ALONE,
    Present,
    newest_pairing,
    with_numpy_limit,
)
from sdk.hardware.targets import TARGETS
from tests.reference.markdown import code_list, page, paragraph, table

_INTRODUCTION = """\
[Enrolment](../how-to/enrol-devices.md) installs these packages for the agent, and
`edge-agent doctor` prints the same ones in its fixes. To install them yourself, see
[Set up a board](../how-to/set-up-a-board.md). A runtime that a device has already is kept, with one
exception: an upgrade replaces a CPU build of ONNX Runtime that would abort on a Jetson."""

_NUMPY = """\
The limit on numpy protects the system's camera and CUDA packages, which were built for the system's
own numpy. Add it to your own `pip install` commands too."""

_OPTIONAL = """\
Every system also gets {requirements}, by `pip install {options}`. They need only numpy,
and their other dependencies could hide the system's OpenCV. Enrolment leaves one out, and says why,
if it has no wheel for the device, if it does not work there, or if it would leave less than 1 GiB
of the disk free."""

_CORAL = """\
A Coral's host gets ONNX Runtime as above, and a LiteRT that fits its libedgetpu. Any other LiteRT
may crash when it loads a model, so the doctor compares the two. This is the pair to get:"""

_PAIRINGS = """\
If the device has a libedgetpu already, the TensorFlow release that it was built for decides.
Google's own build, version `16.0`, is for 2.5."""

_OTHER_BUILDS = """\
A build for another release needs the tflite-runtime of that same release, from
[feranick/TFlite-builds](https://github.com/feranick/TFlite-builds/releases). Give that wheel to
enrolment with `--package`, and install it in your app's environment too."""


def render():
    requirements = " and ".join(code_list(each.requirements) for each in OPTIONAL)
    return page(
        "Packages for each system",
        "the tables in the source",
        _INTRODUCTION,
        table(("System", "Python", "glibc", "Its numpy", "Packages"), _systems()),
        _NUMPY,
        "## Optional runtimes",
        paragraph(_OPTIONAL.format(requirements=requirements, options=" ".join(WHEEL_ALONE))),
        "## With a Coral",
        _CORAL,
        table(("System", "libedgetpu", "Packages"), _corals()),
        _PAIRINGS,
        table(("libedgetpu for TensorFlow", "Python", "Packages"), _pairings()),
        _OTHER_BUILDS,
    )


def own_target(system):
    """The target of a board that runs this system, and has no Coral."""
    return "jetson" if system.startswith("JetPack") else "rpi"


def _systems():
    for name, row in SYSTEMS.items():
        needed = [each for each in packages_for(TARGETS[own_target(name)]) if not each.is_optional]
        yield name, _dotted(row.python), _dotted(row.glibc), row.numpy, _asked(name, needed)


def _corals():
    for name, row in SYSTEMS.items():
        build = f"`16.0tf{_dotted(newest_pairing(row.python).recommended)}.*`"
        yield name, build, _asked(name, [EDGE_TPU_LITERT])


def _pairings():
    for each in PAIRINGS:
        yield _span(each.built_for_tensorflow), _span(each.pythons), code_list(each.requirements)


def _asked(system, packages):
    row = SYSTEMS[system]
    present = Present(row.python, system, {"numpy": row.numpy})
    asked = tuple(name for each in packages for name in each.for_agent(present))
    return code_list(with_numpy_limit(asked, present))


def _span(releases):
    return " to ".join(dict.fromkeys(map(_dotted, releases)))


def _dotted(release):
    return "{}.{}".format(*release)
