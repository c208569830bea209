"""Tries a failed call on the previous version, to learn whether the new one is to blame."""

from __future__ import annotations

from sdk.app.inputs import InputChecker
from sdk.app.metering.meter import Suspect, holds_nan
from sdk.errors import EdgeError
from sdk.ipc.client import SharedRunner
from sdk.ipc.messages import Subject
from sdk.store.reader import InstalledVersion, Store


def works_on(store: Store, model: str, installed: InstalledVersion, suspect: Suspect) -> bool:
    """Return whether `installed` answers the inputs. It runs in the agent, as it may crash."""
    winner = installed.race.selected
    assert winner and winner.runtime and winner.provider and winner.threads
    try:
        manifest = store.manifest(installed.version)
        feeds = InputChecker(model, manifest.interface.inputs).from_mapping(suspect.feeds)
        config = store.runner_config(
            manifest,
            winner.variant,
            winner.runtime,
            winner.provider,
            winner.threads,
            installed.example_shapes,
        )
        subject = Subject(model, installed.version)
        runner = SharedRunner(store, subject, winner.variant, config, winner.fallback)
        try:
            return not holds_nan(runner.run(feeds))
        finally:
            runner.close()
    except EdgeError:
        return False
