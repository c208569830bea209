"""The `edge-agent` command. It uses argparse, to keep the device's installation small."""

from __future__ import annotations

import argparse
import os
import signal
import sys
import tempfile
import threading
from pathlib import Path
from typing import Iterable, Sequence

import msgspec
from msgspec.structs import replace

import agent.link.lean_paho  # noqa: F401  It must come before all that imports paho.
from agent import logs
from agent.doctor import diagnose, diagnose_every_backend
from agent.job import Job
from agent.link.reports import reports_from_outside
from agent.race.probe import probe_all
from agent.service.layout import INTERRUPTED_INSTALL, add_install_options
from agent.status import AgentRun, AgentStatus, ModelSummary, UpgradeSummary
from agent.supervisor import Supervisor
from agent.upgrades.record import Launch, UpgradeFolder
from agent.upgrades.rescue import rescue_if_needed
from sdk.base.formats import AGENT
from sdk.base.locks import is_locked, locked
from sdk.base.paths import local_config, store_folders
from sdk.base.states import EntryState
from sdk.base.text import file_trouble, printable
from sdk.bundle.signing import SigningKey
from sdk.checks.results import with_results
from sdk.errors import EdgeError, InputError
from sdk.runtimes.backends import ACCELERATORS
from sdk.setup.device_config import DeviceConfig, read_config
from sdk.setup.diagnosis import Diagnosis, format_findings, has_problem
from sdk.store.policy import RunPolicy
from sdk.store.reader import Store
from sdk.version import VERSION

# What to tell the user after Ctrl-C, if the interrupt carries no message of its own.
_AFTERMATH = {
    "install": INTERRUPTED_INSTALL,
    "uninstall": "The service may be partly removed. Run the same command again to finish.",
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    try:
        status: int = arguments.command(arguments)
    except (EdgeError, OSError) as error:
        message = printable(file_trouble(error) if isinstance(error, OSError) else str(error))
        print(f"Error: {message}", file=sys.stderr)
        _show(arguments, {"error": message}, [])
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt as interrupt:
        message = f"Interrupted. {str(interrupt) or arguments.aftermath}"
        print(message, file=sys.stderr)
        _show(arguments, {"error": message}, [])
        return 130
    return status


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "edge-agent", description="Install, run and check edgeship's agent on a device."
    )
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    def add(command: object, name: str, summary: str) -> argparse.ArgumentParser:
        each = commands.add_parser(name, help=summary, description=summary)
        each.add_argument(
            "--json", action="store_true", help="Print the result as one JSON document."
        )
        each.set_defaults(command=command, aftermath=_AFTERMATH.get(name, "No model was changed."))
        return each

    run = add(_run, "run", "Run the agent until it is stopped, by default as the device `local`.")
    _add_config_option(run)
    run.add_argument(
        "--http", metavar="HOST:PORT", help="Also serve the models over HTTP at this address."
    )
    # For the local device: end with the parent, whose pipe is our standard input.
    run.add_argument("--attached", action="store_true", help=argparse.SUPPRESS)

    _add_load_options(add(_load, "load", "Install a bundle from a file, with no network."))
    add_install_options(
        add(_install, "install", "Install or upgrade the agent as a systemd service.")
    )
    uninstall = add(_uninstall, "uninstall", "Remove the agent's systemd service.")
    uninstall.add_argument(
        "--purge", action="store_true", help="Also delete the key, config and models."
    )
    _add_config_option(add(_status, "status", "Show the models on this device."))
    doctor = add(_doctor, "doctor", "Test each runtime, and say how to fix each problem.")
    _add_config_option(doctor)
    doctor.add_argument(
        "--deep", action="store_true", help="Also run test models on every backend."
    )
    return parser


def _add_config_option(parser: argparse.ArgumentParser, *, required: bool = False) -> None:
    parser.add_argument(
        "--config",
        type=Path,
        metavar="FILE",
        required=required,
        help="Read the agent's config from this file.",
    )


def _add_load_options(parser: argparse.ArgumentParser) -> None:
    _add_config_option(parser, required=True)
    add = parser.add_argument
    add("bundle", type=Path, help="The bundle, a .edge file from `edge build`.")
    add("--name", help="Install the model under this name, in place of the bundle's own.")
    add(
        "--require",
        choices=ACCELERATORS,
        metavar="PROVIDER",
        help="Reject the model unless it runs on this provider: tensorrt, cuda or edgetpu.",
    )
    add(
        "--allow-interface-change",
        action="store_true",
        help="Switch even if a changed input, output, preprocessing or class name would break "
        "apps.",
    )
    add(
        "--max-threads",
        type=int,
        metavar="N",
        help="Let the model use at most this many CPU threads.",
    )
    add(
        "--timeout",
        type=float,
        default=3600,
        metavar="SECONDS",
        help="Wait at most this long for the installation. [default: 3600]",
    )


def _run(arguments: argparse.Namespace) -> int:
    launch = Launch.take()
    try:
        return _supervise(arguments, launch)
    except (EdgeError, OSError) as error:
        if launch is not None and launch.on_trial:
            UpgradeFolder(Path(launch.folder)).note_trouble(error)
        raise


def _supervise(arguments: argparse.Namespace, launch: Launch | None) -> int:
    path = arguments.config or local_config()
    if not (arguments.config or path.exists()):
        raise InputError(
            "There is no local device yet. Run `edge deploy MODEL` first, or give --config."
        )
    config = read_config(path)
    store = Store(Path(config.store))
    stopping: list[object] = []  # Not an Event: a signal handler must take no lock.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, frame: stopping.append(number))
    if arguments.attached:
        threading.Thread(target=lambda: stopping.append(os.read(0, 1)), daemon=True).start()
    with locked(store.lock, timeout=5, holder="Another agent"):
        if launch is not None:
            config, launch = rescue_if_needed(config, launch)
        logs.start_logging(Store(Path(config.store)).agent)
        sidecars = [] if arguments.attached else _sidecar_commands(config, path, arguments.http)
        if config.join_token is not None:
            from agent.enrolment.joining import join

            config = join(config, sidecars, lambda: bool(stopping))
        if not stopping:
            supervisor = Supervisor(config, sidecars, launch)
            supervisor.run(lambda: bool(stopping), resume_later=not arguments.attached)
    _show(arguments, AgentRun(config.name), [])
    return 0


def _sidecar_commands(
    config: DeviceConfig, path: Path, http_option: str | None
) -> list[Sequence[str]]:
    """Return the command of the HTTP server, if one is configured."""
    if (http := config.http if http_option is None else http_option) is None:
        return []
    from agent.http.address import server_command

    try:
        return [server_command(http, config.http_token, path)]
    except EdgeError as error:
        if http_option is not None:
            raise
        # A service that stopped over this could no longer be reached, or serve its apps.
        logs.log.error("HTTP is off until the next start. %s", error)
        return []


def _load(arguments: argparse.Namespace) -> int:
    from agent.sideload import load_bundle  # The service itself needs no zip reader.

    config = read_config(arguments.config)
    if config.join_token is not None:  # An image has no key, and loading sends nothing.
        config = replace(config, device_key=SigningKey().reveal())
    policy = RunPolicy(
        require=arguments.require,
        max_threads=arguments.max_threads,
        allow_interface_change=arguments.allow_interface_change,
    )
    summary = load_bundle(
        arguments.bundle, config, name=arguments.name, policy=policy, timeout=arguments.timeout
    )
    _show(arguments, summary, summary.lines())
    return 0 if summary.state == EntryState.ACTIVE else 1


def _install(arguments: argparse.Namespace) -> int:
    from agent.service.bootstrap import install_and_show

    return install_and_show(arguments)


def _uninstall(arguments: argparse.Namespace) -> int:
    from agent.service.removal import uninstall

    removal = uninstall(purge=arguments.purge)
    _show(arguments, removal, removal.lines())
    return 0


def _status(arguments: argparse.Namespace) -> int:
    store = _chosen_store(arguments)
    reports = reports_from_outside(store)
    upgrade = UpgradeSummary.of(reports.pop(AGENT, None))
    models = ModelSummary.of_all(reports)
    status = AgentStatus(str(store.root), is_locked(store.lock), models, upgrade)
    _show(arguments, status, status.lines())
    return 0


def _doctor(arguments: argparse.Namespace) -> int:
    store = _chosen_store(arguments)
    diagnosis = _diagnose_deeply(store) if arguments.deep else diagnose(store, probe_all(Job()))
    _show(arguments, diagnosis, format_findings(diagnosis.findings))
    return 1 if has_problem(diagnosis.findings) else 0


def _diagnose_deeply(store: Store) -> Diagnosis:
    """For a device that no host reaches."""
    from sdk.checks.series import CheckSeries  # The service itself seldom needs it.

    diagnosis = diagnose_every_backend(store, Job())
    with tempfile.TemporaryDirectory(prefix="edgeship-") as folder:
        results = list(CheckSeries(Path(folder), {}).run(diagnosis.capabilities))
    return with_results(diagnosis, results)


def _chosen_store(arguments: argparse.Namespace) -> Store:
    if arguments.config:
        return Store(Path(read_config(arguments.config).store))
    folders = store_folders()
    return Store(next((folder for folder in folders if folder.exists()), folders[-1]))


def _show(arguments: argparse.Namespace, document: object, lines: Iterable[str]) -> None:
    if arguments.json:
        sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(document)) + b"\n")
    else:
        sys.stdout.writelines(f"{printable(line)}\n" for line in lines)
