"""Runs the HTTP server process, which starts and ends with the supervisor."""

from __future__ import annotations

import logging
import os
import socket
import sys
import threading
from functools import partial
from pathlib import Path
from typing import Any

import uvicorn

from agent import logs
from agent.http.address import checked_address, listen
from agent.http.app import create_app
from agent.http.connection import BoundedConnection
from sdk.base.process import dump_no_memory
from sdk.errors import EdgeError
from sdk.limits import MAX_HTTP_HEADER_BYTES, MAX_HTTP_PAUSE_SECONDS
from sdk.setup.device_config import read_config
from sdk.store.reader import Store

log = logging.getLogger("edgeship")
_KEEP_ALIVE_SECONDS = 75
_SHUTDOWN_SECONDS = 2


def main() -> int:
    dump_no_memory()
    try:
        config = read_config(Path(sys.argv[2]))
        address = checked_address(sys.argv[1], config.http_token)
        listener = listen(address)
    except EdgeError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    store = Store(Path(config.store))
    logs.start_logging(store.agent)
    # Only uvicorn's errors are logged, because it warns of every malformed request.
    library = logging.getLogger("uvicorn.error")
    library.handlers, library.propagate = log.handlers, False
    threading.Thread(target=_end_with_the_supervisor, daemon=True).start()
    log.info("HTTP is served on http://%s/v2", address)
    serve(listener, store, config.http_token, MAX_HTTP_PAUSE_SECONDS)
    os._exit(0)  # A plain exit would wait for threads that are stuck in a model.


def serve(listener: socket.socket, store: Store, token: str | None, max_pause: float) -> None:
    """Answer requests until SIGTERM. A client may pause for `max_pause` seconds."""
    connection: Any = partial(BoundedConnection, max_pause)
    settings = uvicorn.Config(
        create_app(store, token, max_pause),
        http=connection,
        loop="asyncio",
        ws="none",
        lifespan="off",
        log_config=None,
        log_level=logging.ERROR,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        h11_max_incomplete_event_size=MAX_HTTP_HEADER_BYTES,
    )
    uvicorn.Server(settings).run([listener])


def _end_with_the_supervisor() -> None:
    os.read(0, 1)
    os._exit(0)  # Exit at once, because the next agent needs the port.
