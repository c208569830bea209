"""Implements `edge-agent load`, which installs a bundle file with a deployment's checks."""

from __future__ import annotations

import contextlib
import os
import secrets
import time
from pathlib import Path
from typing import IO

from msgspec.structs import replace

from agent.deployment.handover import Handover, hand_over, raise_if_refused
from agent.link.reports import model_reports
from agent.state.ledger import Ledger
from agent.state.ledger_file import read_ledger
from agent.state.store_writer import StoreWriter
from agent.status import ModelSummary
from agent.supervisor import Supervisor
from sdk.base.formats import check_name
from sdk.base.locks import locked
from sdk.base.states import EntryState
from sdk.bundle.archive import Bundle, open_bundle
from sdk.errors import BundleError, BusyError, TrustError
from sdk.protocol.messages import Entry, ReportedModel
from sdk.protocol.trust import Trust
from sdk.setup.device_config import DeviceConfig
from sdk.setup.options import check_timeout
from sdk.store.policy import RunPolicy
from sdk.store.reader import Store


def load_bundle(
    path: Path,
    config: DeviceConfig,
    *,
    name: str | None,
    policy: RunPolicy,
    timeout: float,
) -> ModelSummary:
    """Install a bundle, through the running agent if there is one."""
    policy.check()
    check_timeout(timeout)
    store = StoreWriter(Path(config.store))
    deadline = time.monotonic() + timeout
    with open_bundle(path) as bundle:
        model = check_name(name or bundle.release.name, "model")
        _become_owner_of(store.root)
        store.create()
        _check_signer(bundle, config, read_ledger(store))
        store.put_manifest(bundle.manifest_bytes)
        with store.hold(bundle.version) as hold:
            for blob in bundle.release.manifests:
                store.put_manifest(bundle.read_manifest(blob))
            lacking = [blob for blob in bundle.release.blobs if not store.blobs.is_intact(blob)]
            store.require_space(sum(blob.size for blob in lacking))
            for blob in lacking:
                bundle.extract(blob, store.blobs.folder)
            entry = policy.applied_to(Entry(model, 0, bundle.version))
            handover = Handover(ticket=secrets.token_hex(8), entry=entry, keys=bundle.seal.keys)
            hand_over(store, handover)
            try:
                report = _wait_for_outcome(handover, store, config, hold, deadline)
            except KeyboardInterrupt:
                raise KeyboardInterrupt(
                    f"Loading '{model}' is not cancelled: the agent goes on with it, now or when "
                    "it next runs. `edge-agent status` shows how it ends."
                ) from None
            return ModelSummary.of(model, report)


def _wait_for_outcome(
    handover: Handover, store: Store, config: DeviceConfig, hold: IO[bytes], deadline: float
) -> ReportedModel:
    """Wait for the agent, or be the agent while none runs. `hold` is closed once it has begun."""
    model = handover.entry.model

    def is_taken_up(ledger: Ledger) -> bool:
        return model in ledger.assignments and ledger.assignments[model].ticket == handover.ticket

    def is_over(ledger: Ledger) -> bool:
        if is_taken_up(ledger):
            hold.close()  # From here on, the ledger keeps the files from clean-up.
            if ledger.assignments[model].state != EntryState.PENDING:
                return True
        elif hold.closed:  # Something newer has replaced it.
            return True
        return time.monotonic() > deadline

    while not is_over(ledger := read_ledger(store)):
        raise_if_refused(store, handover)
        with contextlib.suppress(BusyError), locked(store.lock, timeout=0.2):
            supervisor = Supervisor(replace(config, broker=None))
            supervisor.run(lambda: is_over(supervisor.parts.ledger))  # noqa: B023
            # A quick rejection is followed by a clean-up while `hold` is still open.
            supervisor.parts.reconciler.delete_unused()
    if is_taken_up(ledger):
        return model_reports(store, ledger, {})[model]
    if hold.closed:
        return ReportedModel(state=EntryState.SUPERSEDED, reason="A newer deployment came first.")
    return ReportedModel(state=EntryState.PENDING, reason="The agent has not taken it up.")


def _check_signer(bundle: Bundle, config: DeviceConfig, ledger: Ledger) -> None:
    trust = Trust.pinned(config.fleet, config.root_key)
    # A list that does not verify adds no key, which the check below then says.
    trust = trust.updated((*ledger.keys, *bundle.seal.keys), lambda error: None)
    try:
        bundle.seal.verify(bundle.version, trust.fleet, trust.deploy_keys)
    except TrustError as cause:
        raise BundleError(
            f"Refused: {cause}. Build it on a host of the fleet that this device belongs to."
        ) from cause


def _become_owner_of(folder: Path) -> None:
    """Under sudo, write as the service's user, so that the service can delete the files later."""
    if not hasattr(os, "geteuid") or os.geteuid() != 0 or not folder.exists():
        return
    import pwd

    if (stat := folder.stat()).st_uid:
        try:
            owner = pwd.getpwuid(stat.st_uid)
            os.initgroups(owner.pw_name, owner.pw_gid)
            os.setgid(owner.pw_gid)
        except KeyError:  # A container's user may have no name here.
            os.setgroups([])
            os.setgid(stat.st_gid)
        os.setuid(stat.st_uid)
        os.umask(0o022)
