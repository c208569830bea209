"""What an agent shows that it can do. The new one must pass each check that the old one passed."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any, Callable, Iterator, Sequence

from agent.job import Job
from agent.state.store_writer import StoreWriter
from sdk.base.text import one_line
from sdk.errors import EdgeError, UnavailableError
from sdk.hardware.capability import Capability
from sdk.ipc.messages import Subject
from sdk.runtimes.backends import find_backend
from sdk.setup.device_config import DeviceConfig
from sdk.store.race_results import Candidate

_IN_CHILD = "agent.upgrades.exercises"
_START_SECONDS = 60


def run_checks(
    job: Job,
    store: StoreWriter,
    config: DeviceConfig,
    capabilities: Sequence[Capability],
    only: Sequence[str] | None = None,
) -> dict[str, str | None]:
    """Return each check's name, with why it failed or None."""
    results: dict[str, str | None] = {}
    for name, check in _checks(job, store, config, capabilities):
        if only is None or name in only:
            job.say(f"checking {name}")
            try:
                check()
                results[name] = None
            except EdgeError as error:
                results[name] = one_line(error)
    return {name: results.get(name, "It is gone.") for name in (results if only is None else only)}


def _checks(
    job: Job, store: StoreWriter, config: DeviceConfig, capabilities: Sequence[Capability]
) -> Iterator[tuple[str, Callable[[], None]]]:
    """Old agents hand these names to new ones, so they must never change."""

    def in_child(function: str, seconds: float, *arguments: Any) -> None:
        with job.spawn() as child:
            timeout = _START_SECONDS + seconds
            job.call(child, f"{_IN_CHILD}:{function}", store.root, *arguments, timeout=timeout)

    is_first = True
    for subject, winner in _winners(store):
        backend = find_backend(winner.runtime or "", winner.provider or "")
        seconds = 2 * backend.load_limit + 4 * config.call_timeout
        yield f"the runtime of '{subject.name}'", partial(_find, winner, capabilities)
        # Loading a model of the Edge TPU here would take the accelerator from its apps.
        if not backend.exclusive:
            yield f"the answers of '{subject.name}'", partial(in_child, "answer", seconds, subject)
        # A worker keeps its model for minutes, so the others are spared that memory.
        if backend.exclusive or is_first:
            name = f"the shared serving of '{subject.name}'"
            yield name, partial(in_child, "answer_shared", seconds, subject)
        is_first = False
    yield "the store's socket", partial(in_child, "ask_socket", 0)
    if config.http is not None:
        yield "HTTP", partial(in_child, "ask_http", 60, config.http, config.http_token)


def _winners(store: StoreWriter) -> list[tuple[Subject, Candidate]]:
    found = []
    for model in store.names():
        pointer = store.sound_pointer(model)
        for member, each in (pointer.active.each_member() if pointer else {}).items():
            if (winner := each.race.selected) is not None:
                with suppress(EdgeError):  # This agent does not know its backend.
                    find_backend(winner.runtime or "", winner.provider or "")
                    found.append((Subject(model, each.version, member), winner))
    return found


def _find(winner: Candidate, capabilities: Sequence[Capability]) -> None:
    working = {(each.runtime, each.provider) for each in capabilities if each.works}
    if (winner.runtime, winner.provider) not in working:
        raise UnavailableError(f"{winner.runtime} on {winner.provider} does not work.")
