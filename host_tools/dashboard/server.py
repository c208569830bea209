"""Serves the page and its data, on loopback. No request changes anything."""

import errno
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib.resources import files
from importlib.resources.abc import Traversable
from socketserver import ThreadingTCPServer
from typing import Any
from urllib.parse import parse_qsl

import msgspec

from host_tools.dashboard.fleet_view import DataSource, FleetView
from host_tools.dashboard.latency import read_latency
from host_tools.dashboard.timeline import read_timeline
from host_tools.dashboard.watcher import keep_current, open_fleet
from host_tools.fleet.history import open_history
from sdk.base.paths import edge_home
from sdk.errors import EdgeError, InputError
from sdk.limits import MAX_DASHBOARD_CONNECTIONS

DEFAULT_PORT = 8470
_ADDRESS = "127.0.0.1"
_HOSTS = (_ADDRESS, "localhost", "[::1]")
_MOST_HOURS = 24 * 3660
_TYPES = {
    "css": "text/css; charset=utf-8",
    "html": "text/html; charset=utf-8",
    "js": "text/javascript; charset=utf-8",
    "svg": "image/svg+xml",
}
_HEADERS = {
    "Cache-Control": "no-store",
    # Trusted types make the browser refuse any string as markup, so a device's text stays text.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


@dataclass(frozen=True)
class Dashboard:
    url: str


@contextmanager
def open_dashboard(*, port: int = DEFAULT_PORT) -> Iterator[Dashboard]:
    """Serve the dashboard on 127.0.0.1 for as long as a `with` block lasts.

        with host_tools.open_dashboard(port=0) as dashboard:
            print(dashboard.url)

    Port 0 takes any free port.
    """
    if not 0 <= port <= 65535:
        raise InputError(f"--port is {port}. Give 1 to 65535, or 0 for any free port.")
    fleet = open_fleet()  # Fail here on a wrong key, rather than on the page.
    view = FleetView(DataSource(str(edge_home()), fleet.id if fleet else None))
    stopping = threading.Event()
    with ExitStack() as stack:
        server = stack.enter_context(_listen(port, view))
        watcher = threading.Thread(target=keep_current, args=(view, stopping), daemon=True)
        watcher.start()
        stack.callback(watcher.join, 10)
        stack.callback(stopping.set)
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        stack.callback(server.shutdown)
        yield Dashboard(f"http://{_ADDRESS}:{server.server_address[1]}/")


def _listen(port: int, view: FleetView) -> "_Server":
    try:
        return _Server(port, view)
    except OSError as cause:
        why = "it is in use" if cause.errno == errno.EADDRINUSE else cause.strerror
        raise EdgeError(
            f"Cannot listen on port {port}: {why}. Give another with --port, or 0 for any."
        ) from cause


def _page_files(folder: Traversable, path: str = "") -> Iterator[tuple[str, tuple[str, bytes]]]:
    for file in folder.iterdir():
        if file.is_dir():
            yield from _page_files(file, f"{path}/{file.name}")
        elif kind := _TYPES.get(file.name.rpartition(".")[2]):
            yield f"{path}/{file.name}", (kind, file.read_bytes())


class _Server(ThreadingTCPServer):
    # On Windows this would let two servers share the port.
    allow_reuse_address = sys.platform != "win32"
    daemon_threads = True
    request_queue_size = MAX_DASHBOARD_CONNECTIONS

    def __init__(self, port: int, view: FleetView) -> None:
        self.view = view
        self.page = dict(_page_files(files(__package__) / "page"))
        self.page["/"] = self.page.pop("/index.html")
        self._slots = threading.Semaphore(MAX_DASHBOARD_CONNECTIONS)
        super().__init__((_ADDRESS, port), _Handler)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._slots.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            super().finish_request(request, client_address)
        except ConnectionError:
            pass  # The tab was closed.
        finally:
            self._slots.release()


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        # Another site can point its own host name at loopback, or have the browser call us unseen.
        if not _is_loopback(self.headers.get("Host", "")):
            self._refuse(HTTPStatus.FORBIDDEN, "Open the dashboard as localhost or 127.0.0.1.")
        elif path in self.server.page:
            self._answer(HTTPStatus.OK, *self.server.page[path])
        elif self.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin"):
            self._refuse(HTTPStatus.FORBIDDEN, "Other pages may not read the dashboard.")
        else:
            self._answer_with_data(path, dict(parse_qsl(query)))

    def log_message(self, *_: Any, **__: Any) -> None:
        pass

    def _answer_with_data(self, path: str, query: Mapping[str, str]) -> None:
        try:
            data = _read(self.server.view, path, query)
        except EdgeError as error:
            bad = isinstance(error, InputError)
            self._refuse(HTTPStatus.BAD_REQUEST if bad else HTTPStatus.SERVICE_UNAVAILABLE, error)
            return
        if data is None:
            self._refuse(HTTPStatus.NOT_FOUND, "There is no such page or device.")
        else:
            self._answer(HTTPStatus.OK, "application/json", msgspec.json.encode(data))

    def _refuse(self, status: HTTPStatus, why: object) -> None:
        self._answer(status, "application/json", msgspec.json.encode({"error": str(why)}))

    def _answer(self, status: HTTPStatus, kind: str, body: bytes) -> None:
        self.send_response(status)
        for name, value in {**_HEADERS, "Content-Type": kind, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)


def _is_loopback(host: str) -> bool:
    """Whether a Host header names loopback. Any port will do, since an ssh tunnel may change it."""
    name, _, port = host.lower().rpartition(":")
    return (name if port.isdecimal() else host.lower()) in _HOSTS


def _read(view: FleetView, path: str, query: Mapping[str, str]) -> object | None:
    if path == "/api/fleet":
        return view.changes(query.get("since", ""))
    if path == "/api/device" and (card := view.watch(query.get("name", ""))):
        return {"status": card.status, "details": card.details}
    if path == "/api/timeline" and (fleet := open_fleet()):
        return read_timeline(fleet, view.source, query.get("model", ""), query.get("device"))
    if path == "/api/latency" and (fleet := open_fleet()):
        hours = query.get("hours", "")
        if not (hours.isdecimal() and len(hours) < 10 and 0 < int(hours) <= _MOST_HOURS):
            raise InputError(f"Give `hours` as a whole number from 1 to {_MOST_HOURS}.")
        with open_history(fleet) as history:
            return read_latency(history, query.get("model", ""), query.get("device"), int(hours))
    return None
