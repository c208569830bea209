"""Loads the best form of a deployed model that works in this process."""

from __future__ import annotations

import logging
from contextlib import ExitStack

from sdk.bundle.manifest import Manifest, short
from sdk.errors import BundleError, EdgeError, ModelNotFoundError, UnavailableError
from sdk.loaded import Loaded, loading
from sdk.race_results import Candidate
from sdk.runtimes import open_runner
from sdk.runtimes.base import Launch
from sdk.store import Release, Store

log = logging.getLogger("edgeship")


def load_deployed(store: Store, name: str) -> tuple[Loaded, Release]:
    """The active version or, if its files are damaged, the one before."""
    pointer = store.pointer(name)
    if pointer is None:
        raise ModelNotFoundError(f"'{name}' was removed from {store.root}. Deploy it again.")
    try:
        return load_release(store, name, pointer.active), pointer.active
    except BundleError as damage:
        if store.pointer(name) != pointer:  # Not damage: deployments overtook this reader.
            return load_deployed(store, name)
        if pointer.previous is None or not pointer.previous_fits:
            raise
        return load_release(store, name, pointer.previous, [str(damage)]), pointer.previous


def load_release(
    store: Store, name: str, release: Release, passed_over: list[str] | None = None
) -> Loaded:
    """Try the passing candidates, best first. Any that is passed over shows in `fallback`."""
    faults = list(passed_over or ())
    damaged = False
    with ExitStack() as cleanup:
        manifest = store.manifest(release.version)
        try:
            cleanup.enter_context(store.hold(release.version))
        except FileNotFoundError as cause:
            raise BundleError(f"Version {short(release.version)} was cleared out.") from cause
        for candidate in release.race.passing:
            try:
                launch = _checked_launch(store, manifest, release, candidate)
                with loading:
                    runner = open_runner(launch)
            except EdgeError as error:
                damaged = damaged or isinstance(error, BundleError)
                faults.append(f"{candidate.variant} on {candidate.provider}: {error}")
                continue
            fallback = " ".join(dict.fromkeys(faults)) or None
            if fallback:
                form = f"{short(release.version)} {candidate.variant} on {candidate.provider}"
                log.warning("'%s' runs as %s, not as deployed. %s", name, form, fallback)
            return Loaded(
                name=name,
                version=release.version,
                variant=candidate.variant,
                launch=launch,
                runner=runner,
                interface=manifest.interface,
                metadata=manifest.metadata,
                fallback=fallback,
                releases=[cleanup.pop_all().close],
            )
    kind = BundleError if damaged else UnavailableError
    raise kind(f"'{name}' {short(release.version)} cannot run. {' '.join(dict.fromkeys(faults))}")


def _checked_launch(
    store: Store, manifest: Manifest, release: Release, candidate: Candidate
) -> Launch:
    # A flipped bit in the weights would load, and silently change the answers.
    if not all(map(store.is_intact, manifest.variant(candidate.variant).blobs)):
        raise BundleError("its stored file is damaged. Deploy the model again.")
    assert candidate.runtime and candidate.provider and candidate.threads
    return store.launch(
        manifest,
        candidate.variant,
        candidate.runtime,
        candidate.provider,
        candidate.threads,
        release.example_shapes,
    )
