"""Has devices' agents run the hardware checks, for `doctor --deep`."""

import tempfile
from pathlib import Path
from typing import NamedTuple

from host_tools.connection.orders import collect
from host_tools.connection.session.peer import Peer
from host_tools.connection.session.session import Session
from sdk.base.progress import Progress
from sdk.checks import compiled
from sdk.checks.results import CheckRequest, CheckResult, with_results
from sdk.errors import EdgeError
from sdk.hardware.targets import find_target
from sdk.limits import MAX_CHECK_RESULTS, MAX_DEEP_DOCTOR_SECONDS
from sdk.protocol.features import HARDWARE_CHECKS
from sdk.runtimes.backends import backends_for
from sdk.setup.diagnosis import Diagnosis, Finding


class Checked(NamedTuple):
    # What kept a device's checks from running, or from finishing.
    obstacles: list[Finding]
    # By device. Its findings end with those of its checks.
    diagnoses: dict[str, Diagnosis]
    results: dict[str, tuple[CheckResult, ...]]


def check_hardware(session: Session, progress: Progress) -> Checked:
    checked, orders = Checked([], {}, {}), {}
    with_edge_tpu = [name for name, peer in session.peers.items() if _has_edge_tpu(peer)]
    model = _compile(checked.obstacles, progress) if with_edge_tpu else {}
    for name, peer in session.peers.items():
        if peer.online and not peer.has(HARDWARE_CHECKS):
            detail = f"The agent of '{name}' is too old for --deep, and needs an upgrade."
            checked.obstacles.append(Finding(name, "problem", detail, f"edge device add {name}"))
        else:
            orders[name] = CheckRequest(compiled=model if name in with_edge_tpu else {})
    limits = MAX_CHECK_RESULTS, MAX_DEEP_DOCTOR_SECONDS
    for name, found in collect(session, orders, progress, *limits).items():
        checked.results[name] = tuple(found.rows)
        if found.last.error is not None:
            detail = f"The checks did not finish. {found.last.error}"
            checked.obstacles.append(Finding(name, "problem", detail))
        if found.last.diagnosis is not None:
            checked.diagnoses[name] = with_results(found.last.diagnosis, found.rows)
    return checked


def _has_edge_tpu(peer: Peer) -> bool:
    """Whether the agent reports an Edge TPU or, as it may not have probed, its target has one."""
    providers = {backend.provider for backend in backends_for(compiled.VARIANT)}
    capabilities = peer.report.capabilities if peer.report else ()
    is_seen = any(each.provider in providers and each.hardware for each in capabilities)
    return is_seen or compiled.VARIANT in find_target(peer.device.target).variants


def _compile(obstacles: list[Finding], progress: Progress) -> dict[str, bytes]:
    from host_tools.converters.edgetpu.compiler import compile_file

    progress("compiling a model for the Edge TPU")
    try:
        with tempfile.TemporaryDirectory(prefix="edgeship-") as folder:
            return compiled.pack(compile_file(compiled.SOURCE, Path(folder)))
    except EdgeError as error:
        detail = f"The Edge TPU cannot be checked without a compiled model. {error}"
        obstacles.append(Finding("Edge TPU compiler", "problem", detail))
        return {}
