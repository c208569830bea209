"""Sends whole messages and descriptors over a Unix packet socket, so none is ever half sent."""

from __future__ import annotations

import array
import contextlib
import os
import socket
import sys
from pathlib import Path
from typing import Any, Iterator

import msgspec

from sdk.base.text import format_limit, one_line
from sdk.errors import BusyError, EdgeError, InputError, NoAgentError, UnavailableError
from sdk.ipc.messages import Refusal
from sdk.limits import MAX_SOCKET_MESSAGE_BYTES
from sdk.store.reader import Store

SUPPORTED = sys.platform == "linux"
_LONGEST_ADDRESS = 107
_F_GET_SEALS = 1034
# Linux's flags as plain numbers: arithmetic on the enums costs microseconds a call.
_CTRUNC, _TRUNC, _DONTWAIT, _NOSIGNAL = 0x8, 0x20, 0x40, 0x4000
_encode = msgspec.json.Encoder().encode


def new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


@contextlib.contextmanager
def address_of(path: Path) -> Iterator[str]:
    """A name for `path` that fits a socket address, however deep the store lies."""
    if len(os.fsencode(path)) <= _LONGEST_ADDRESS:
        yield str(path)
        return
    folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def connect(store: Store) -> socket.socket:
    """Reach the store's agent. It never waits."""
    if not SUPPORTED:
        raise UnavailableError(
            "Shared serving needs Linux, for its shared memory. Load the model without `shared`."
        )
    with contextlib.ExitStack() as cleanup:
        connection = cleanup.enter_context(new_socket())
        connection.setblocking(False)
        try:
            with address_of(store.socket) as address:
                connection.connect(address)
        except PermissionError as cause:
            raise UnavailableError(
                f"This user may not reach the agent at {store.socket}. "
                "Join the group that `edge-agent doctor` names."
            ) from cause
        except BlockingIOError as cause:
            raise BusyError("The agent has too many callers waiting. Try again.") from cause
        except OSError as cause:
            raise NoAgentError(
                f"No agent serves {store.root} ({cause.strerror}). Start it with `edge-agent run`."
            ) from cause
        cleanup.pop_all()
    return connection


def is_served(store: Store) -> bool:
    try:
        connect(store).close()
    except BusyError:
        pass
    except UnavailableError:
        return False
    return True


def send(connection: socket.socket, message: object, descriptor: int | None = None) -> None:
    """Send a message without blocking. A peer that lets the socket's buffer fill is broken."""
    rights = []
    if descriptor is not None:
        rights.append((socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [descriptor])))
    connection.sendmsg([_encode(message)], rights, _DONTWAIT | _NOSIGNAL)


def seals_of(descriptor: int) -> int:
    """Return the seals of shared memory. Raises `OSError` for any other descriptor."""
    import fcntl

    return fcntl.fcntl(descriptor, _F_GET_SEALS)


def refuse(connection: socket.socket, error: EdgeError) -> None:
    """Send `error` as a refusal, and close the connection."""
    with connection, contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RD)
        send(connection, Refusal.of(error))
        # Closing on unread messages would reset the connection, and hide the refusal.
        while connection.recv(1, socket.MSG_DONTWAIT):
            pass


def receive(
    connection: socket.socket, decoder: msgspec.json.Decoder[Any]
) -> tuple[Any, int | None]:
    """The next message, and its descriptor if it has one, which the caller must close.

    Raises `EOFError` at the end, and `InputError` for anything that `decoder` does not take.
    """
    data, rights, flags, _ = connection.recvmsg(
        MAX_SOCKET_MESSAGE_BYTES, socket.CMSG_SPACE(4), socket.MSG_CMSG_CLOEXEC
    )
    descriptors = [each for _, _, packed in rights for each in array.array("i", packed)]
    try:
        if not data:
            raise EOFError
        if flags & _TRUNC:
            limit = format_limit(MAX_SOCKET_MESSAGE_BYTES)
            raise InputError(f"The message is over {limit}. Tensors go in shared memory.")
        if len(descriptors) > 1 or flags & _CTRUNC:
            raise InputError("The message has more descriptors than can be taken. Send one.")
        try:
            message = decoder.decode(data)
        except (msgspec.DecodeError, ValueError, RecursionError) as cause:
            raise InputError(
                f"The message is malformed: {one_line(cause)}. Call the model through `sdk`."
            ) from cause
        return message, descriptors.pop() if descriptors else None
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
