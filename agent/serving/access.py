"""Creates the store's socket, which only the agent's own group may use."""

from __future__ import annotations

import contextlib
import os
import shlex
import socket

from sdk.ipc.channel import SUPPORTED, address_of, new_socket
from sdk.limits import MAX_CONNECTIONS
from sdk.setup.diagnosis import Finding
from sdk.store.reader import Store

_SUBJECT = "shared serving"


def listen(store: Store) -> socket.socket:
    """Listen on the store's socket. The caller holds the lock, so an existing socket is stale."""
    folder = store.socket.parent
    folder.mkdir(mode=0o700, exist_ok=True)
    os.chown(folder, -1, os.getegid())
    folder.chmod(0o750)
    # Apps watch for the name, so it appears only once it can be connected to.
    unnamed = store.socket.with_suffix(".new")
    unnamed.unlink(missing_ok=True)
    with contextlib.ExitStack() as cleanup:
        listener = cleanup.enter_context(new_socket())
        with address_of(unnamed) as address:
            listener.bind(address)
        unnamed.chmod(0o660)
        listener.listen(MAX_CONNECTIONS)
        listener.setblocking(False)
        unnamed.replace(store.socket)
        cleanup.pop_all()
    return listener


def finding(store: Store) -> Finding:
    """Return `doctor`'s finding on what an app or a container needs to reach the agent."""
    if not SUPPORTED:
        return Finding(_SUBJECT, "note", "it needs Linux, as do live metrics and health")
    import grp

    try:
        number = store.socket.parent.stat().st_gid
    except OSError:
        return Finding(_SUBJECT, "note", f"no agent has run on {store.root} yet")
    group = str(number)
    with contextlib.suppress(KeyError):
        group = grp.getgrgid(number).gr_name
    mount = shlex.quote(f"{store.root}:/store:ro")
    return Finding(
        _SUBJECT,
        "ok",
        f"for the group {group}; a container needs "
        f"-v {mount} -e EDGE_STORE=/store --group-add {number}",
    )
