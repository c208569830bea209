"""Works out which wheels a device lacks for an agent. Whatever it has already is preferred."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion

from host_tools.upgrade.wheels import Platform, Wheel
from sdk.errors import EdgeError
from sdk.hardware.packages import (
    CUDA_BINDINGS,
    LITERT_DISTRIBUTIONS,
    NCNN,
    ONNXRUNTIME_DISTRIBUTIONS,
    OPENVINO,
)
from sdk.limits import MAX_RESOLUTION_STEPS

# These must fit the board's drivers and system packages, which only enrolment can see. Those of
# one group stand in for each other, as a Jetson's onnxruntime-gpu does for onnxruntime.
_GROUPS = (
    ("numpy",),
    ("tensorrt",),
    ONNXRUNTIME_DISTRIBUTIONS,
    LITERT_DISTRIBUTIONS,
    CUDA_BINDINGS.distributions,
    OPENVINO.modules,
    NCNN.modules,
)
_BOARDS_OWN = {name: group for group in _GROUPS for name in group}


class NeedsEnrolmentError(EdgeError):
    """The agent needs another runtime or numpy than the device has."""


def lacking_wheels(
    agent: Wheel,
    platform: Platform,
    installed: Mapping[str, str],
    fetch: Callable[[str, Platform], Wheel],
    extras: tuple[str, ...] = (),
) -> list[Wheel]:
    """Return the wheels to send with `agent`. `installed` has the device's versions, by name."""
    if not agent.requires_python.contains(platform.python, prereleases=True):
        raise NeedsEnrolmentError(
            f"The new agent needs Python {agent.requires_python}, and it has {platform.python}."
        )
    has: dict[str, str] = {canonicalize_name(name): it for name, it in installed.items()}
    chosen: dict[str, Wheel] = {}
    # Limits only narrow, so that the search cannot go round in a circle.
    limits: dict[str, SpecifierSet] = defaultdict(SpecifierSet)
    for _ in range(MAX_RESOLUTION_STEPS):
        needs = list(_needs(agent, extras, chosen, platform))
        unmet = (each for each in needs if not _is_met(each[1], chosen, has))
        if (first := next(unmet, None)) is None:
            return [chosen[name] for name in sorted(chosen.keys() & {_name(r) for _, r in needs})]
        asker, need = first
        if (name := _name(need)) not in _BOARDS_OWN:
            for _, each in needs:
                limits[_name(each)] &= each.specifier
        elif asker is agent:
            held = ", ".join(f"{it} {has[it]}" for it in _BOARDS_OWN[name] if it in has) or "none"
            raise NeedsEnrolmentError(
                f"The new agent needs {name}{need.specifier}, and it has {held}. An upgrade never "
                "replaces a board's runtimes or numpy."
            )
        else:  # An earlier release of the package that asks may do with what the board has.
            name = asker.name
            limits[name] &= f"<{asker.version}"
        chosen[name] = fetch(f"{name}{limits[name]}", platform)
    raise NeedsEnrolmentError(f"No set of wheels was found in {MAX_RESOLUTION_STEPS} steps.")


def _needs(
    agent: Wheel, extras: tuple[str, ...], chosen: Mapping[str, Wheel], platform: Platform
) -> Iterator[tuple[Wheel, Requirement]]:
    """Yield each requirement that holds on the device, with the wheel that asks for it."""
    queue = [(agent, extra) for extra in ("", *extras)]
    for wheel, extra in queue:
        for need in wheel.requires:
            if need.marker is None or need.marker.evaluate({**platform.markers, "extra": extra}):
                yield wheel, need
                if found := chosen.get(_name(need)):
                    queue += [(found, it) for it in ("", *need.extras) if (found, it) not in queue]


def _is_met(need: Requirement, chosen: Mapping[str, Wheel], has: Mapping[str, str]) -> bool:
    if wheel := chosen.get(name := _name(need)):
        return need.specifier.contains(wheel.version, prereleases=True)
    versions = (has[each] for each in _BOARDS_OWN.get(name, (name,)) if each in has)
    try:
        return any(need.specifier.contains(each, prereleases=True) for each in versions)
    except InvalidVersion:  # Debian has a few, such as "1.1build1".
        return False


def _name(need: Requirement) -> str:
    return canonicalize_name(need.name)
