"""Blob stores on loopback: a small HTTP server that can misbehave, and SeaweedFS for S3."""

import json
import signal
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.processes import Process, eventually, free_port, is_listening
from tests.tools import program


class WebStore:
    """GET, HEAD, PUT and DELETE of `files`. `faults` are used up, one for each GET of a blob."""

    def __init__(self, certificate=None):
        self.files, self.requests, self.faults = {}, [], []
        self.ranges, self.authorization = True, None
        # How many more deletions it allows.
        self.deletions = float("inf")
        self.closing = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.store, self._server.handle_error = self, lambda *arguments: None
        self._server.socket.listen(1024)  # A whole fleet may come at once.
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        scheme = "https" if certificate else "http"
        self.url = f"{scheme}://127.0.0.1:{self._server.server_port}/models"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()

    def headers(self, name, method="GET"):
        return [headers.get(name) for made, headers in self.requests if made == method]


class _Handler(BaseHTTPRequestHandler):
    def do_PUT(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.store.requests.append(("PUT", self.headers))
        self.server.store.files[self.path.rpartition("/")[2]] = body
        self.answer(201)

    def do_DELETE(self):
        store = self.server.store
        store.requests.append(("DELETE", self.headers))
        if store.deletions == 0:
            return self.answer(405)
        store.deletions -= 1
        return self.answer(404 if store.files.pop(self.path.rpartition("/")[2], 0) == 0 else 204)

    def do_GET(self):
        store = self.server.store
        store.requests.append((self.command, self.headers))
        data = store.files.get(self.path.rpartition("/")[2])
        if self.command == "GET" and store.faults and not self.path.endswith(("-index", "-lease")):
            store.faults.pop(0)(self, data)
        elif self.command == "GET" and store.authorization != self.headers["Authorization"]:
            self.answer(401)
        elif data is None:
            self.answer(404)
        elif store.ranges and self.headers["Range"]:
            start = int(self.headers["Range"][6:-1])
            extent = f"bytes {start}-{len(data) - 1}/{len(data)}"
            self.answer(206, data[start:], {"Content-Range": extent})
        else:
            self.answer(200, data)

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class Seaweed(Process):
    """An S3 server that refuses strangers, with a key that writes and one that only reads."""

    WRITE_KEY, READ_KEY = "writer:wr1te/secret+", "reader:re4d/secret+"

    def __init__(self, folder):
        rights = {self.WRITE_KEY: ["Admin", "Read", "Write", "List"], self.READ_KEY: ["Read"]}
        identities = []
        for key, actions in rights.items():
            name, secret = key.split(":")
            credentials = [{"accessKey": name, "secretKey": secret}]
            identities.append({"name": name, "credentials": credentials, "actions": actions})
        folder.mkdir()
        (folder / "s3.json").write_text(json.dumps({"identities": identities}))
        services = ("master", "volume", "filer", "s3")
        ports = {f"{each}.port{kind}": free_port() for each in services for kind in ("", ".grpc")}
        settings = {
            **ports,
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 64,
            "volume.max": 20,
            "volume.minFreeSpace": 0,
            "volume.preStopSeconds": 0,
            "s3": "true",
            "s3.config": folder / "s3.json",
            "s3.port.iceberg": 0,
        }
        self.port, self._ports = ports["s3.port"], list(ports.values())
        self.endpoint = f"http://127.0.0.1:{self.port}"
        flags = [f"-{name}={value}" for name, value in settings.items()]
        command = [program("weed"), f"-logdir={folder}", "server", *flags]
        super().__init__(command, folder / "weed.log")

    def start(self):
        super().start()
        eventually(lambda: is_listening(self.port) or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        return self

    def stop(self):
        """Its data is of no use now, and a clean stop is slow."""
        super().stop(signal.SIGKILL)
        for port in self._ports:  # It has no option for the place of its gRPC sockets.
            for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                path.unlink()
