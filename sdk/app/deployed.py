"""Loads the best form of a deployed model that works, in this process or through the agent."""

from __future__ import annotations

import logging
from contextlib import ExitStack
from functools import partial
from typing import Callable, Sequence

from msgspec.structs import replace

from sdk.app.loaded import LoadedVersion, open_here
from sdk.app.metering.exporter import start_meter
from sdk.bundle.guard import Fallback
from sdk.bundle.manifest import Manifest, short
from sdk.errors import (
    BundleError,
    BusyError,
    EdgeError,
    ModelNotFoundError,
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


def load_deployed(
    store: Store, name: str, shared: bool | None = None
) -> tuple[LoadedVersion, InstalledVersion]:
    """The active version or, if no form of it is left undamaged, the one before."""
    pointer = store.pointer(name)
    if pointer is None:
        raise ModelNotFoundError(f"'{name}' was removed from {store.root}. Deploy it again.")
    try:
        return load_release(store, name, pointer.active, shared=shared), pointer.active
    except BundleError as damage:
        if store.pointer(name) != pointer:  # Not damage: deployments overtook this reader.
            return load_deployed(store, name, shared)
        if pointer.previous is None or not pointer.previous_fits:
            raise
        return load_release(store, name, pointer.previous, [str(damage)], shared), pointer.previous


def load_release(
    store: Store,
    name: str,
    release: InstalledVersion,
    passed_over: list[str] | None = None,
    shared: bool | None = None,
) -> LoadedVersion:
    """Try the passing candidates, then their fallbacks. Any passed over shows in `fallback`."""
    faults = list(passed_over or ())
    damaged = provisional = False
    subject = Subject(name, release.version)
    with ExitStack() as cleanup:
        manifest = store.manifest(release.version)
        try:
            cleanup.enter_context(store.hold(release.version))
        except FileNotFoundError as cause:
            raise BundleError(f"Version {short(release.version)} was cleared out.") from cause
        for candidate in release.race.usable:
            if release.require not in (None, candidate.provider) and not damaged:
                continue  # A fallback. Only another version's answers would be worse.
            try:
                launch = _launch(store, manifest, release, candidate)
                runner = _open(store, manifest, subject, release, candidate, launch, shared)
            except EdgeError as error:
                if shared and (isinstance(error, (NoAgentError, BusyError)) or not SUPPORTED):
                    raise
                damaged = damaged or isinstance(error, BundleError)
                provisional = provisional or isinstance(error, (BusyError, WorkerLostError))
                faults.append(f"{candidate.variant} on {place_of(candidate)}: {error}")
                continue
            if faults:
                form = f"{short(release.version)} {candidate.variant} on {place_of(candidate)}"
                log.warning("'%s' runs as %s, not as deployed. %s", name, form, _joined(faults))
            if runner.slow_start:
                faults.append(runner.slow_start)
            in_process = not isinstance(runner, SharedRunner)
            return LoadedVersion(
                name=name,
                version=release.version,
                variant=candidate.variant,
                launch=launch,
                runner=runner,
                interface=manifest.interface,
                metadata=manifest.metadata,
                fallback=_joined(faults) or None,
                float_fallback=candidate.fallback,
                provisional=provisional,
                meter=start_meter(store, subject, in_process, candidate.fallback is not None),
                releases=[cleanup.pop_all().close],
            )
    kind = BundleError if damaged else UnavailableError
    raise kind(f"'{name}' {short(release.version)} cannot run. {_joined(faults)}")


def _joined(faults: list[str]) -> str:
    return " ".join(dict.fromkeys(faults))


def open_stored(
    store: Store,
    manifest: Manifest,
    variant: str,
    launch: RunnerConfig,
    fallback: Fallback | None = None,
    stand_ins: Sequence[Callable[[], Runner]] = (),
) -> Runner:
    """Load a stored variant into this process, with its guard if it has one.

    `stand_ins` are tried if this process cannot run the fallback.
    """
    guard = manifest.variant(variant).guard
    _check_intact(store, manifest, variant, "its stored file")
    # An agent that knows no guard names no fallback.
    if guard is None or (fallback is None and manifest.allow_unguarded):
        return open_here(launch)
    if fallback is None or fallback not in guard.fallbacks:
        raise UnavailableError(f"{variant} runs only with its fallback. Upgrade edgeship.")
    _check_intact(store, manifest, fallback.variant, f"its fallback, {fallback.variant},")
    on_cpu = store.launch(manifest, fallback.variant, fallback.runtime, "cpu", launch.threads, {})
    # It is hashed again when it loads, which may be much later.
    own = partial(open_stored, store, manifest, fallback.variant, on_cpu)
    return GuardedRunner(open_here(launch), guard, [own, *stand_ins])


def _check_intact(store: Store, manifest: Manifest, variant: str, title: str) -> None:
    # A flipped bit in the weights would load, and silently change the answers.
    if not all(map(store.blobs.is_intact, manifest.variant(variant).blobs)):
        raise BundleError(f"{title} is damaged. Deploy the model again.")


def is_exclusive(launch: RunnerConfig) -> bool:
    return find_backend(launch.runtime, launch.provider).exclusive


def _open(
    store: Store,
    manifest: Manifest,
    subject: Subject,
    release: InstalledVersion,
    candidate: Candidate,
    launch: RunnerConfig,
    shared: bool | None,
) -> Runner:
    def here() -> Runner:
        stand_ins = _stand_ins(store, manifest, subject, release, candidate)
        return open_stored(
            store, manifest, candidate.variant, launch, candidate.fallback, stand_ins
        )

    def in_agent() -> Runner:
        return _open_shared(store, subject, candidate, launch)

    if shared is not None or not SUPPORTED:
        return in_agent() if shared else here()
    if is_exclusive(launch):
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
    store: Store, subject: Subject, candidate: Candidate, launch: RunnerConfig
) -> Runner:
    # The worker has the agent's cores, however few this process may use.
    as_raced = replace(launch, threads=candidate.threads)
    runner = SharedRunner(store, subject, candidate.variant, as_raced, candidate.fallback)
    runner.warm_up()
    return runner


def _stand_ins(
    store: Store,
    manifest: Manifest,
    subject: Subject,
    release: InstalledVersion,
    guarded: Candidate,
) -> list[Callable[[], Runner]]:
    """For a fallback that this process cannot run: another float form here, or it in the agent."""
    if guarded.fallback is None:
        return []
    own = (guarded.fallback.variant, guarded.fallback.runtime, "cpu")
    here: dict[object, Callable[[], Runner]] = {}
    in_agent: list[Callable[[], Runner]] = []
    for each in release.race.without_guards().passing:
        launch = _launch(store, manifest, release, each)
        if each.form != own:
            here.setdefault(each.form, partial(open_stored, store, manifest, each.variant, launch))
        elif not in_agent:
            in_agent.append(partial(_open_shared, store, subject, each, launch))
    return [*here.values(), *in_agent]


def _launch(
    store: Store, manifest: Manifest, release: InstalledVersion, candidate: Candidate
) -> RunnerConfig:
    assert candidate.runtime and candidate.provider and candidate.threads
    return store.launch(
        manifest,
        candidate.variant,
        candidate.runtime,
        candidate.provider,
        candidate.threads,
        release.example_shapes,
    )


def handed_over(store: Store, loaded: LoadedVersion) -> LoadedVersion:
    """`loaded` as the agent will run it from the next call on, once this process has let go."""
    assert loaded.variant is not None
    subject = Subject(loaded.name, loaded.version)
    return LoadedVersion(
        name=loaded.name,
        version=loaded.version,
        variant=loaded.variant,
        launch=loaded.launch,
        runner=SharedRunner(store, subject, loaded.variant, loaded.launch, loaded.float_fallback),
        interface=loaded.interface,
        metadata=loaded.metadata,
        fallback=loaded.fallback,
        float_fallback=loaded.float_fallback,
        releases=[store.hold(loaded.version).close],
        meter=start_meter(store, subject, in_process=False, guarded=bool(loaded.float_fallback)),
    )
