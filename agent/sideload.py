"""`edge-agent load`: a bundle from a file, through the same checks as one from the link."""

from __future__ import annotations

import contextlib
import os
import secrets
import time
from pathlib import Path

from msgspec.structs import replace

from agent.handover import Handover, hand_over
from agent.ledger import Ledger
from agent.ledger_file import read_ledger
from agent.reports import model_reports
from agent.store_writer import StoreWriter
from agent.supervisor import Supervisor
from sdk.bundle.archive import Bundle, open_bundle
from sdk.device_config import DeviceConfig
from sdk.errors import BundleError, BusyError, TrustError
from sdk.formats import check_name
from sdk.locks import locked
from sdk.protocol.messages import Entry, ModelReport
from sdk.protocol.trust import Trust


def load_bundle(
    path: Path,
    config: DeviceConfig,
    *,
    name: str | None,
    require: str | None,
    allow_interface_change: bool,
    timeout: float,
) -> tuple[str, ModelReport]:
    """Install a bundle, through the running agent if there is one. Gives its name and outcome."""
    store = StoreWriter(Path(config.store))
    deadline = time.monotonic() + timeout
    with open_bundle(path) as bundle:
        model = check_name(name or bundle.manifest.name, "model")
        _become_owner_of(store.root)
        store.create()
        _check_signer(bundle, config, read_ledger(store))
        store.put_manifest(bundle.manifest_bytes)
        with store.hold(bundle.version) as hold:
            lacking = [blob for blob in bundle.manifest.blobs if not store.is_intact(blob)]
            store.require_room(sum(blob.size for blob in lacking))
            for blob in lacking:
                bundle.extract(blob, store.blobs)
            entry = Entry(model, 0, bundle.version, None, require, allow_interface_change)
            ticket = secrets.token_hex(8)
            hand_over(store, Handover(ticket, entry, bundle.seal.keys))

            def is_over(ledger: Ledger) -> bool:
                held = ledger.assignments.get(model)
                if held is not None and held.ticket == ticket:
                    hold.close()  # From here on, the ledger keeps the files from clean-up.
                    if held.state != "pending":
                        return True
                elif hold.closed:  # Something newer has replaced it.
                    return True
                return time.monotonic() > deadline

            while not is_over(read_ledger(store)):
                with contextlib.suppress(BusyError), locked(store.lock, timeout=0.2):
                    supervisor = Supervisor(replace(config, broker=None))
                    supervisor.run(lambda: is_over(supervisor.ledger))  # noqa: B023
            taken_up = hold.closed
    ledger = read_ledger(store)
    if model in ledger.assignments and ledger.assignments[model].ticket == ticket:
        return model, model_reports(store, ledger, {})[model]
    if taken_up:
        return model, ModelReport(state="superseded", reason="A newer deployment came first.")
    return model, ModelReport(state="pending", reason="The agent has not taken it up.")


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
    """Under sudo, write as the service's user, so that the service can clear the files out."""
    if not hasattr(os, "geteuid") or os.geteuid() != 0 or not folder.exists():
        return
    import pwd

    if uid := folder.stat().st_uid:
        owner = pwd.getpwuid(uid)
        os.initgroups(owner.pw_name, owner.pw_gid)
        os.setgid(owner.pw_gid)
        os.setuid(uid)
        os.umask(0o022)
