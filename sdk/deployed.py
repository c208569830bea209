"""Loads the best form of a deployed model that works, in this process or through the agent."""

from __future__ import annotations

import logging
from contextlib import ExitStack

from msgspec.structs import replace

from sdk.bundle.manifest import Manifest, short
from sdk.errors import (
    BundleError,
    BusyError,
    EdgeError,
    ModelNotFoundError,
    NoAgentError,
    UnavailableError,
)
from sdk.figures.courier import start_meter
from sdk.loaded import Loaded, loading
from sdk.race_results import Candidate, place_of
from sdk.runtimes import find_backend, open_runner
from sdk.runtimes.base import Launch, Runner
from sdk.sharing.channel import SUPPORTED
from sdk.sharing.client import SharedRunner, WorkerLostError
from sdk.sharing.messages import Subject
from sdk.store import Release, Store

log = logging.getLogger("edgeship")


def load_deployed(store: Store, name: str, shared: bool | None = None) -> tuple[Loaded, Release]:
    """The active version or, if its files are damaged, the one before."""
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
    release: Release,
    passed_over: list[str] | None = None,
    shared: bool | None = None,
) -> Loaded:
    """Try the passing candidates, best first. Any that is passed over shows in `fallback`."""
    faults = list(passed_over or ())
    damaged = provisional = False
    subject = Subject(name, release.version)
    with ExitStack() as cleanup:
        manifest = store.manifest(release.version)
        try:
            cleanup.enter_context(store.hold(release.version))
        except FileNotFoundError as cause:
            raise BundleError(f"Version {short(release.version)} was cleared out.") from cause
        for candidate in release.race.passing:
            try:
                launch = _launch(store, manifest, release, candidate)
                runner = _open(store, manifest, subject, candidate, launch, shared)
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
            return Loaded(
                name=name,
                version=release.version,
                variant=candidate.variant,
                launch=launch,
                runner=runner,
                interface=manifest.interface,
                metadata=manifest.metadata,
                fallback=_joined(faults) or None,
                provisional=provisional,
                meter=start_meter(store, subject, not isinstance(runner, SharedRunner)),
                releases=[cleanup.pop_all().close],
            )
    kind = BundleError if damaged else UnavailableError
    raise kind(f"'{name}' {short(release.version)} cannot run. {_joined(faults)}")


def _joined(faults: list[str]) -> str:
    return " ".join(dict.fromkeys(faults))


def open_stored(store: Store, manifest: Manifest, variant: str, launch: Launch) -> Runner:
    """Load a stored variant into this process."""
    # A flipped bit in the weights would load, and silently change the answers.
    if not all(map(store.is_intact, manifest.variant(variant).blobs)):
        raise BundleError("its stored file is damaged. Deploy the model again.")
    with loading:
        return open_runner(launch)


def is_exclusive(launch: Launch) -> bool:
    return find_backend(launch.runtime, launch.provider).exclusive


def _open(
    store: Store,
    manifest: Manifest,
    subject: Subject,
    candidate: Candidate,
    launch: Launch,
    shared: bool | None,
) -> Runner:
    def here() -> Runner:
        return open_stored(store, manifest, candidate.variant, launch)

    def in_agent() -> Runner:
        # The worker has the agent's cores, however few this process may use.
        as_raced = replace(launch, threads=candidate.threads)
        runner = SharedRunner(store, subject, candidate.variant, as_raced)
        runner.warm_up()
        return runner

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


def _launch(store: Store, manifest: Manifest, release: Release, candidate: Candidate) -> Launch:
    assert candidate.runtime and candidate.provider and candidate.threads
    return store.launch(
        manifest,
        candidate.variant,
        candidate.runtime,
        candidate.provider,
        candidate.threads,
        release.example_shapes,
    )


def handed_over(store: Store, loaded: Loaded) -> Loaded:
    """`loaded` as the agent will run it from the next call on, once this process has let go."""
    assert loaded.variant is not None
    subject = Subject(loaded.name, loaded.version)
    return Loaded(
        name=loaded.name,
        version=loaded.version,
        variant=loaded.variant,
        launch=loaded.launch,
        runner=SharedRunner(store, subject, loaded.variant, loaded.launch),
        interface=loaded.interface,
        metadata=loaded.metadata,
        fallback=loaded.fallback,
        releases=[store.hold(loaded.version).close],
        meter=start_meter(store, subject, in_process=False),
    )
