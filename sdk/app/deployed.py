"""Loads a deployed model's best working candidate, in this process or through the agent."""

from __future__ import annotations

import logging
from contextlib import ExitStack
from functools import partial
from typing import IO, Callable, Sequence

from msgspec.structs import replace

from sdk.app.loaded import LoadedVersion, open_here
from sdk.app.metering.exporter import start_meter
from sdk.bundle.guard import Fallback
from sdk.bundle.manifest import Manifest, short
from sdk.errors import (
    BundleError,
    BusyError,
    EdgeError,
    NoAgentError,
    UnavailableError,
)
from sdk.guard.runner import GuardedRunner
from sdk.ipc.channel import SUPPORTED
from sdk.ipc.client import SharedRunner, WorkerLostError
from sdk.ipc.messages import Subject
from sdk.runtimes.backends import find_backend
from sdk.runtimes.runner import Runner, RunnerConfig
from sdk.store.race_results import Candidate, place_of
from sdk.store.reader import InstalledVersion, Store

log = logging.getLogger("edgeship")


def hold_version(store: Store, version: str) -> IO[bytes]:
    try:
        return store.hold(version)
    except FileNotFoundError as cause:
        raise BundleError(
            f"The stored manifest of {short(version)} is damaged or missing."
        ) from cause


def load_installed(
    store: Store,
    subject: Subject,
    installed: InstalledVersion,
    release: str,
    passed_over: Sequence[str] = (),
    shared: bool | None = None,
) -> LoadedVersion:
    """Load a member's first candidate that works. Its `fallback` says why others did not.

    `release` is the version that messages name.
    """
    name, faults = subject.name, list(passed_over)
    damaged = provisional = False
    with ExitStack() as cleanup:
        cleanup.enter_context(hold_version(store, installed.version))
        manifest = store.manifest(installed.version)
        for candidate in installed.race.usable:
            if installed.require not in (None, candidate.provider) and not damaged:
                # With --require, a CPU fallback is used only if the required candidate is damaged.
                continue
            try:
                config = _runner_config(store, manifest, installed, candidate)
                runner = _open(store, manifest, subject, installed, candidate, config, shared)
            except EdgeError as error:
                if shared and (isinstance(error, (NoAgentError, BusyError)) or not SUPPORTED):
                    raise
                damaged = damaged or isinstance(error, BundleError)
                provisional = provisional or isinstance(error, (BusyError, WorkerLostError))
                faults.append(f"{candidate.variant} on {place_of(candidate)}: {error}")
                continue
            if faults:
                running = f"{short(release)} {candidate.variant} on {place_of(candidate)}"
                log.warning("'%s' runs as %s, not as deployed. %s", name, running, _joined(faults))
            if runner.slow_start:
                faults.append(runner.slow_start)
            in_process = not isinstance(runner, SharedRunner)
            return LoadedVersion(
                name=name,
                version=installed.version,
                variant=candidate.variant,
                config=config,
                runner=runner,
                interface=manifest.interface,
                metadata=manifest.metadata,
                fallback=_joined(faults) or None,
                float_fallback=candidate.fallback,
                provisional=provisional,
                meter=start_meter(store, subject, in_process, candidate.fallback is not None),
                cleanups=[cleanup.pop_all().close],
                deployed_as=(store, subject),
            )
    kind = BundleError if damaged else UnavailableError
    raise kind(f"'{name}' {short(release)} cannot run. {_joined(faults)}")


def _joined(faults: list[str]) -> str:
    return " ".join(dict.fromkeys(faults))


def open_stored(
    store: Store,
    manifest: Manifest,
    variant: str,
    config: RunnerConfig,
    fallback: Fallback | None = None,
    alternatives: Sequence[Callable[[], Runner]] = (),
) -> Runner:
    """Load a stored variant into this process, with its guard if it has one.

    `alternatives` are tried if this process cannot run the fallback.
    """
    guard = manifest.variant(variant).guard
    _check_intact(store, manifest, variant, "its stored file")
    # An agent that knows no guard names no fallback.
    if guard is None or (fallback is None and manifest.allow_unguarded):
        return open_here(config)
    if fallback is None or fallback not in guard.fallbacks:
        raise UnavailableError(f"{variant} runs only with its fallback. Upgrade edgeship.")
    _check_intact(store, manifest, fallback.variant, f"its fallback, {fallback.variant},")
    on_cpu = store.runner_config(
        manifest, fallback.variant, fallback.runtime, "cpu", config.threads, {}
    )
    # It is hashed again when it loads, which may be much later.
    own = partial(open_stored, store, manifest, fallback.variant, on_cpu)
    return GuardedRunner(open_here(config), guard, [own, *alternatives])


def _check_intact(store: Store, manifest: Manifest, variant: str, title: str) -> None:
    # A flipped bit in the weights would load, and silently change the answers.
    if not all(map(store.blobs.is_intact, manifest.variant(variant).blobs)):
        raise BundleError(f"{title} is damaged. Deploy the model again.")


def is_exclusive(config: RunnerConfig) -> bool:
    return find_backend(config.runtime, config.provider).exclusive


def _open(
    store: Store,
    manifest: Manifest,
    subject: Subject,
    installed: InstalledVersion,
    candidate: Candidate,
    config: RunnerConfig,
    shared: bool | None,
) -> Runner:
    def here() -> Runner:
        alternatives = _alternatives(store, manifest, subject, installed, candidate)
        return open_stored(
            store, manifest, candidate.variant, config, candidate.fallback, alternatives
        )

    def in_agent() -> Runner:
        return _open_shared(store, subject, candidate, config)

    if shared is not None or not SUPPORTED:
        return in_agent() if shared else here()
    if is_exclusive(config):
        try:
            return in_agent()
        except UnavailableError:
            return here()
    try:
        return here()
    except BundleError:
        raise
    except EdgeError as error:
        try:
            return in_agent()
        except NoAgentError:
            raise error from error.__cause__
        except EdgeError as refusal:
            if str(refusal) == str(error):
                raise
            raise type(refusal)(f"{error} Nor can the agent run it: {refusal}") from error


def _open_shared(
    store: Store, subject: Subject, candidate: Candidate, config: RunnerConfig
) -> Runner:
    # The worker has the agent's cores, however few this process may use.
    as_raced = replace(config, threads=candidate.threads)
    runner = SharedRunner(store, subject, candidate.variant, as_raced, candidate.fallback)
    runner.warm_up()
    return runner


def _alternatives(
    store: Store,
    manifest: Manifest,
    subject: Subject,
    installed: InstalledVersion,
    guarded: Candidate,
) -> list[Callable[[], Runner]]:
    """Return loaders for a fallback that fails here: other float variants, then the agent."""
    if guarded.fallback is None:
        return []
    own = (guarded.fallback.variant, guarded.fallback.runtime, "cpu")
    here: dict[object, Callable[[], Runner]] = {}
    in_agent: list[Callable[[], Runner]] = []
    for each in installed.race.without_guards().passing:
        config = _runner_config(store, manifest, installed, each)
        if each.key != own:
            here.setdefault(each.key, partial(open_stored, store, manifest, each.variant, config))
        elif not in_agent:
            in_agent.append(partial(_open_shared, store, subject, each, config))
    return [*here.values(), *in_agent]


def _runner_config(
    store: Store, manifest: Manifest, installed: InstalledVersion, candidate: Candidate
) -> RunnerConfig:
    assert candidate.runtime and candidate.provider and candidate.threads
    return store.runner_config(
        manifest,
        candidate.variant,
        candidate.runtime,
        candidate.provider,
        candidate.threads,
        installed.example_shapes,
    )


def handed_over(store: Store, subject: Subject, loaded: LoadedVersion) -> LoadedVersion:
    """Return a copy of `loaded` that runs in the agent from its next call on."""
    assert loaded.variant is not None
    return LoadedVersion(
        name=loaded.name,
        version=loaded.version,
        variant=loaded.variant,
        config=loaded.runner_config,
        runner=SharedRunner(
            store, subject, loaded.variant, loaded.runner_config, loaded.float_fallback
        ),
        interface=loaded.interface,
        metadata=loaded.metadata,
        fallback=loaded.fallback,
        float_fallback=loaded.float_fallback,
        cleanups=[store.hold(loaded.version).close],
        meter=start_meter(store, subject, in_process=False, guarded=bool(loaded.float_fallback)),
        deployed_as=(store, subject),
    )
