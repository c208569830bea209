"""The `edge-agent` command. It uses argparse, to keep the device's installation small."""

from __future__ import annotations

import argparse
import os
import signal
import sys
import threading
from pathlib import Path
from typing import Iterable, Sequence

import msgspec
from msgspec.structs import replace

from agent import journal
from agent.doctor import diagnose
from agent.job import Job
from agent.ledger_file import read_ledger
from agent.probe import probe_all
from agent.reports import model_reports
from agent.service.options import add_install_options
from agent.supervisor import Supervisor
from sdk.bundle.manifest import short
from sdk.bundle.signing import SigningKey
from sdk.device_config import read_config
from sdk.diagnosis import format_findings, has_problem
from sdk.errors import EdgeError, InputError
from sdk.locks import is_locked, locked
from sdk.places import local_config, store_folders
from sdk.protocol.messages import ModelReport
from sdk.runtimes import ACCELERATORS
from sdk.store import Store
from sdk.text import printable
from sdk.version import VERSION


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    try:
        status: int = arguments.command(arguments)
    except (EdgeError, OSError) as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        _show(arguments, {"error": str(error)}, [])
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
    return status


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("edge-agent", description="edgeship's service on a device.")
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    def add(
        command: object, name: str, summary: str, config: bool | None
    ) -> argparse.ArgumentParser:
        each = commands.add_parser(name, help=summary, description=summary)
        if config is not None:
            each.add_argument("--config", type=Path, required=config, help="the agent's config")
        each.add_argument("--json", action="store_true", help="print one JSON document")
        each.set_defaults(command=command)
        return each

    run = add(_run, "run", "Take deployments until stopped; by default as `local`.", config=False)
    run.add_argument("--http", metavar="HOST:PORT", help="also serve the models over HTTP")
    # For the local device: end with the parent, whose pipe is our standard input.
    run.add_argument("--attached", action="store_true", help=argparse.SUPPRESS)

    load = add(_load, "load", "Install a bundle from a file, with no network.", config=True)
    load.add_argument("bundle", type=Path, help="a .edge file from `edge build`")
    load.add_argument("--name", help="the model's name, if not the bundle's own")
    load.add_argument("--require", choices=ACCELERATORS, help="refuse to run on anything else")
    load.add_argument("--allow-interface-change", action="store_true", help="even if apps break")
    load.add_argument("--timeout", type=float, default=3600, help="seconds to wait")

    install = add(_install, "install", "Install or upgrade the systemd service.", config=True)
    add_install_options(install)

    uninstall = add(_uninstall, "uninstall", "Remove the systemd service.", config=None)
    uninstall.add_argument("--purge", action="store_true", help="also its key, config and models")

    add(_status, "status", "Show the models on this device.", config=False)
    add(_doctor, "doctor", "Try each runtime, and say how to fix what fails.", config=False)
    return parser


def _run(arguments: argparse.Namespace) -> int:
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
        journal.start_logging(store.agent)
        http = config.http if arguments.http is None else arguments.http
        companions = []
        if http is not None and not arguments.attached:
            from agent.http.address import server_command

            try:
                companions.append(server_command(http, config.http_token, path))
            except EdgeError as error:
                if arguments.http is not None:
                    raise
                # A service that stopped over this could no longer be reached, or serve its apps.
                journal.log.error("HTTP is off until the next start. %s", error)
        if config.join_token is not None:
            from agent.joining import join

            config = join(config, companions, lambda: bool(stopping))
        if not stopping:
            supervisor = Supervisor(config, companions)
            supervisor.run(lambda: bool(stopping), resume_later=not arguments.attached)
    _show(arguments, {"name": config.name, "stopped": True}, [])
    return 0


def _load(arguments: argparse.Namespace) -> int:
    from agent.sideload import load_bundle  # The service itself needs no zip reader.

    config = read_config(arguments.config)
    if config.join_token is not None:  # An image has no key, and loading sends nothing.
        config = replace(config, device_key=SigningKey().reveal())
    model, report = load_bundle(
        arguments.bundle,
        config,
        name=arguments.name,
        require=arguments.require,
        allow_interface_change=arguments.allow_interface_change,
        timeout=arguments.timeout,
    )
    _show(arguments, _summary(model, report), [_describe(model, report)])
    return 0 if report.state == "active" else 1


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
    reports = model_reports(store, read_ledger(store), {})
    held = {model: report for model, report in reports.items() if report.state != "removed"}
    running = is_locked(store.lock)
    lines = [f"The agent of {store.root} is {'running' if running else 'not running'}."]
    lines += [_describe(*each) for each in held.items()] or ["No model is deployed."]
    models = [_summary(*each) for each in held.items()]
    _show(arguments, {"store": str(store.root), "running": running, "models": models}, lines)
    return 0


def _doctor(arguments: argparse.Namespace) -> int:
    diagnosis = diagnose(_chosen_store(arguments), probe_all(Job()))
    _show(arguments, diagnosis, format_findings(diagnosis.findings))
    return 1 if has_problem(diagnosis.findings) else 0


def _chosen_store(arguments: argparse.Namespace) -> Store:
    if arguments.config:
        return Store(Path(read_config(arguments.config).store))
    folders = store_folders()
    return Store(next((folder for folder in folders if folder.exists()), folders[-1]))


def _summary(model: str, report: ModelReport) -> dict[str, object]:
    race = report.race or (report.active and report.active.race)
    return {
        "model": model,
        "state": report.state,
        "reason": report.reason or report.problem,
        "version": report.active and short(report.active.version),
        "selected": report.active and report.active.race and report.active.race.selected,
        "candidates": race.candidates if race else (),
    }


def _describe(model: str, report: ModelReport) -> str:
    line = f"{model}: nothing serves"
    if report.active and report.active.race and (winner := report.active.race.selected):
        line = (
            f"{model}: {short(report.active.version)} serves as {winner.variant} on "
            f"{winner.provider}, {winner.p50_ms} ms"
        )
        if report.active.race.accelerator_unused:
            line += f". The accelerator is not used: {report.active.race.accelerator_unused}"
    if report.state != "active":
        line += f". The last deployment is {report.state}. {report.reason or ''}"
    return line


def _show(arguments: argparse.Namespace, document: object, lines: Iterable[str]) -> None:
    if arguments.json:
        sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(document)) + b"\n")
    else:
        sys.stdout.writelines(f"{printable(line)}\n" for line in lines)
