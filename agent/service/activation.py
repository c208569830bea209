"""The installer's second half, run inside the new environment: runtimes, a check, the switch.

`bootstrap` writes an order to its standard input, and reads its answer. Both are JSON.
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Optional, Tuple

import msgspec

from agent.doctor import diagnose
from agent.http.address import checked_address
from agent.service import account, runtimes
from agent.service.configuration import settle
from agent.service.environment import pip_install
from agent.service.sandbox import run_sandboxed
from agent.service.switch import Setup, switch
from agent.service.system import apt_install, say
from agent.service.unit import render_unit, systemd_version
from sdk.base.paths import SYSTEM_CONFIG, SYSTEM_ENVIRONMENT
from sdk.base.text import one_line, read_text_file
from sdk.bundle.signing import SigningKey
from sdk.errors import EdgeError, InputError
from sdk.hardware.board import read_board
from sdk.hardware.targets import DEVICE_TARGETS, TARGETS, choose_target, plugged_in
from sdk.runtimes.backends import BACKENDS
from sdk.setup.diagnosis import Diagnosis, describe_board, format_findings
from sdk.setup.installation import Installation, app_advice
from sdk.setup.wheel import WHEEL_NAME
from sdk.store.reader import Store

_DOCTOR_SECONDS = 900


class InstallRequest(msgspec.Struct):
    config: str
    source: str
    target: Optional[str]
    keep_key: bool
    packages: Tuple[str, ...]


def main() -> None:
    answer: dict[str, object]
    try:
        result = activate(msgspec.json.decode(sys.stdin.buffer.read(), type=InstallRequest))
        answer = {"result": result, "lines": _describe(result)}
    except (EdgeError, OSError) as error:
        answer = {"error": str(error), "bad_input": isinstance(error, InputError)}
    except KeyboardInterrupt:
        sys.exit(130)
    sys.stdout.buffer.write(msgspec.json.encode(answer))


def activate(order: InstallRequest) -> Installation:
    if order.target not in (None, *DEVICE_TARGETS):
        choices = ", ".join(DEVICE_TARGETS)
        raise InputError(f"A device cannot be {order.target!r}. Choose {choices}.")
    new, old, board = Path(sys.prefix), Setup.in_service(), read_board()
    held = None if old.config is None else read_text_file(SYSTEM_CONFIG)
    config, text, notes = settle(order.config, order.source, held, order.keep_key)
    if config.http:
        checked_address(config.http, config.http_token)
    seen = choose_target(board.kind)
    target = TARGETS[order.target or seen.name]
    say(f"found {describe_board(board)}")
    if seen.accelerator and seen != target:
        name = seen.name
        notes += (f"It looks like a {name} device. To use its accelerator, add --target {name}.",)

    before = _working_in(old)
    if debs := [path for path in order.packages if path.endswith(".deb")]:
        apt_install(*debs)
        notes += ("The .deb files are installed for the whole system, and are not taken back.",)
    notes += tuple(runtimes.install(new, target, board, order.packages))
    if config.http:
        say("installing the HTTP server")
        pip_install(new, f"{new / WHEEL_NAME}[http]")
    account.create(Path(config.store), [*filter(None, [target.accelerator]), *plugged_in()])
    say("trying the runtimes")
    store = Store(Path(config.store))
    setup = Setup(new, text.encode(), render_unit(config.store, systemd_version()).encode())
    diagnosis = _check(setup, before, store, notes)
    say("starting the service")
    switch(old, setup)

    present = runtimes.find_installed(target, board)
    return Installation(
        name=config.name,
        key=SigningKey(config.device_key).public if config.device_key else "",
        target=target.name,
        upgraded=old.environment is not None,
        broker=config.broker.url if config.broker else None,
        doctor=diagnose(store, diagnosis.capabilities),
        app_command=runtimes.app_command(SYSTEM_ENVIRONMENT / WHEEL_NAME, target, present),
        notes=(*notes, *account.admit_installer()),
        username=config.broker.username if config.broker else None,
    )


def _working_in(setup: Setup) -> set[str]:
    try:
        return set() if None in setup else _working(_diagnose(setup))
    except EdgeError:
        return set()


def _check(new: Setup, before: set[str], store: Store, notes: tuple[str, ...]) -> Diagnosis:
    """Refuse an environment that runs nothing, or less than the one in service."""
    diagnosis = _diagnose(new)
    # The old agent may have a backend that this edgeship has dropped, such as ACL.
    needed = (each for each in BACKENDS if each not in runtimes.OPTIONAL.values())
    lost = {f"{each.runtime} on {each.provider}" for each in needed} & before
    lost -= _working(diagnosis)
    if lost or not _working(diagnosis):
        what = f"could no longer use {', '.join(sorted(lost))}" if lost else "could run no model"
        headline = f"The new agent {what}, so it was not put into service."
        if lost:
            headline += " To accept that, first run: sudo edge-agent uninstall"
        findings = diagnose(store, diagnosis.capabilities).findings
        raise EdgeError("\n  ".join([headline, *notes, *format_findings(findings)]))
    return diagnosis


def _diagnose(setup: Setup) -> Diagnosis:
    """Try the runtimes inside the unit's sandbox, which may keep a driver from starting."""
    assert setup.unit is not None
    command = f"{setup.environment}/bin/edge-agent doctor --json"
    output, said = run_sandboxed(setup.unit.decode(errors="replace"), command, _DOCTOR_SECONDS)
    try:
        return msgspec.json.decode(output, type=Diagnosis)
    except msgspec.DecodeError:
        raise EdgeError(
            f"The new agent does not run, so it was not put into service: {one_line(said[-400:])}"
        ) from None


def _working(diagnosis: Diagnosis) -> set[str]:
    usable = (each for each in diagnosis.capabilities if each.works)
    return {f"{each.runtime} on {each.provider}" for each in usable}


def _describe(result: Installation) -> list[str]:
    done = "upgraded" if result.upgraded else "installed"
    joining = "The disk can be cloned now. Each clone makes its own key, and waits for approval."
    return [
        f"The agent of '{result.name}' is {done} and running, with the target {result.target}.",
        *(f"  {line}" for line in format_findings(result.doctor.findings)),
        *result.notes,
        *(() if result.key else (joining,)),
        *app_advice(result.app_command, result.target),
    ]


if __name__ == "__main__":
    main()
