"""`doctor`: tests what the host and its devices need."""

import importlib.util
import os
import platform
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from host_tools.base.extras import install_command
from host_tools.base.outputs import DOCTOR_REPORT, check_output
from host_tools.base.paths import PathLike
from host_tools.connection.broker_checks import broker_findings
from host_tools.connection.embedded_broker import BrokerClient, Endpoint, embedded_broker
from host_tools.connection.routes import connect
from host_tools.connection.session.peer import Peer
from host_tools.connection.session.session import Session
from host_tools.fleet.home import Fleet
from host_tools.fleet.selection import select_devices
from host_tools.monitoring.hardware_checks import check_hardware
from sdk.base.files import write_atomically
from sdk.base.paths import LOCAL_DEVICE, local_config
from sdk.base.process import python_command
from sdk.base.progress import Progress, ignore_progress
from sdk.base.text import one_line
from sdk.checks.redaction import Redactor
from sdk.checks.results import CheckResult
from sdk.errors import EdgeError, InputError
from sdk.setup.diagnosis import Diagnosis, DoctorRequest, Finding, has_problem
from sdk.version import VERSION

_PROBE_SECONDS = 600
_REPORT, _REPORT_FORMAT = "doctor-report.json", 1
_EXTRAS = {
    "tflite": (("ai_edge_litert", "uv"), "TFLite and Edge TPU variants"),
    "ncnn": (("ncnn", "uv"), "ncnn variants"),
    "torch": (("torch",), "PyTorch models"),
}


@dataclass(frozen=True)
class Checkup:
    host: tuple[Finding, ...]
    devices: dict[str, Diagnosis]
    # By device, the result of each hardware check. Only `deep` runs them.
    checks: dict[str, tuple[CheckResult, ...]] = field(default_factory=dict)
    # The file that `deep` wrote, to attach to a bug report.
    report: Path | None = None

    @property
    def healthy(self) -> bool:
        """Whether no finding is a problem."""
        findings = (self.host, *(each.findings for each in self.devices.values()))
        return not any(map(has_problem, findings))


def doctor(
    *,
    devices: Sequence[str] = (),
    deep: bool = False,
    output: PathLike | None = None,
    progress: Progress = ignore_progress,
) -> Checkup:
    """Test the setup of the named devices, and say how to fix each problem.

    With no `devices`, it tests this computer, both as a host and as the device `local`. With
    `deep`, each agent also runs test models on every backend, and a report without secrets is
    written to `output`, which is doctor-report.json by default.
    """
    if output is not None and not deep:
        raise InputError("Only --deep writes a report. Add --deep, or leave out -o.")
    report = check_output(output or _REPORT, DOCTOR_REPORT) if deep else None
    fleet = Fleet.open()
    chosen = select_devices(fleet, devices or [LOCAL_DEVICE], None, {})
    host = [] if devices else [*_host_findings(fleet, progress)]
    if report is not None:
        with connect(fleet, chosen, progress) as session:
            obstacles, diagnoses, results = check_hardware(session, progress)
        checkup = Checkup((*host, *obstacles), diagnoses, results)
        return _write_report(Redactor(fleet.settings.broker).clean(checkup), report)
    found = {}
    if any(device.is_local for device in chosen):
        progress("trying the runtimes")
        found[LOCAL_DEVICE] = _diagnose_local()
    if remote := [device for device in chosen if not device.is_local]:
        with connect(fleet, remote, progress) as session:
            for name, peer in session.peers.items():
                try:
                    progress(f"{name}: trying the runtimes")
                    found[name] = _diagnose_remote(session, peer)
                except EdgeError as error:
                    host.append(Finding(name, "problem", str(error)))
    return Checkup(tuple(host), found)


def _write_report(checkup: Checkup, path: Path) -> Checkup:
    """Logs and deployed models stay out, because their errors may quote samples."""
    document = {
        "doctor_report": _REPORT_FORMAT,
        "edgeship": VERSION,
        "healthy": checkup.healthy,
        "host": checkup.host,
        "devices": checkup.devices,
        "checks": checkup.checks,
    }
    write_atomically(path, msgspec.json.format(msgspec.json.encode(document)) + b"\n")
    return replace(checkup, report=path)


def _host_findings(fleet: Fleet, progress: Progress) -> Iterator[Finding]:
    system = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    yield Finding("edgeship", "ok", f"{VERSION}, {system}")
    yield Finding("fleet", "ok", f"{fleet.id}, in {fleet.folder}")
    for extra, (modules, purpose) in _EXTRAS.items():
        if all(map(importlib.util.find_spec, modules)):
            yield Finding(f"[{extra}] extra", "ok", f"installed, for {purpose}")
        else:
            detail = f"not installed; needed for {purpose}"
            yield Finding(f"[{extra}] extra", "note", detail, install_command(extra))
    yield _compiler_finding()
    if shutil.which("ssh") is None:
        yield Finding("ssh", "note", "not found; needed for --ssh", "install an OpenSSH client")
    progress("trying the broker")
    broker = fleet.settings.broker
    yield from broker_findings(fleet, broker) if broker else [_embedded_finding()]


def _compiler_finding() -> Finding:
    from host_tools.converters.edgetpu.compiler import COMPILER_VARIABLE

    if os.environ.get(COMPILER_VARIABLE, "").strip():
        # The command stays out of a report, since one that reaches another computer may log in.
        return Finding("Edge TPU compiler", "ok", f"the command in {COMPILER_VARIABLE}")
    if program := shutil.which("edgetpu_compiler"):
        return Finding("Edge TPU compiler", "ok", program)
    fix = f"install it as docs/how-to/set-up-a-board.md shows, or set {COMPILER_VARIABLE}"
    return Finding("Edge TPU compiler", "note", "not found; needed for --target coral", fix)


def _embedded_finding() -> Finding:
    try:
        with embedded_broker(Endpoint("", dict[str, BrokerClient]().get)):
            return Finding("broker", "ok", "the embedded one starts on loopback")
    except EdgeError as error:
        return Finding("broker", "problem", str(error), "edge init --broker URL")


def _diagnose_remote(session: Session, peer: Peer) -> Diagnosis:
    for attempt in range(_PROBE_SECONDS):
        diagnosis = session.ask(peer, DoctorRequest(afresh=attempt == 0, patient=True))
        if diagnosis is not None:
            return diagnosis
        session.wait(lambda: False, 1)
    raise EdgeError(f"Trying its runtimes took over {_PROBE_SECONDS} s. See `edge logs`.")


def _diagnose_local() -> Diagnosis:
    command = python_command("agent.cli", "doctor", "--json", "--config", str(local_config()))
    try:
        result = subprocess.run(command, capture_output=True, timeout=_PROBE_SECONDS, check=False)
        return msgspec.json.decode(result.stdout, type=Diagnosis)
    except subprocess.TimeoutExpired:
        raise EdgeError(f"Trying the runtimes took over {_PROBE_SECONDS} s. Try again.") from None
    except msgspec.DecodeError:
        said = one_line(result.stderr.decode(errors="replace")[-400:])
        raise EdgeError(f"`edge-agent doctor` failed: {said} Install edgeship again.") from None
