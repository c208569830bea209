"""A proxy on loopback that gives Mosquitto the habits of a hosted broker."""

import socket
import socketserver
import threading
import time
from contextlib import suppress

from sdk.protocol.broker import Broker

_PUBLISH, _SUBSCRIBE, _SUBACK, _RETAIN = 0x30, 0x82, 0x90, 0x01


class HostedBroker(socketserver.ThreadingTCPServer):
    """`decide` gets a SUBSCRIBE's topics, and says "pass", "refuse", "ignore" or "hang up".

    The retained messages of the topics in `late` arrive that many seconds late.
    """

    daemon_threads = True
    request_queue_size = 64

    def __init__(self, mosquitto, decide, late=None):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream, self.decide, self.late = mosquitto.port, decide, late or {}
        self.broker = Broker.on_loopback(self.server_address[1])
        # The time and the topics of each SUBSCRIBE.
        self.subscribes = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        self._writing = threading.Lock()
        with socket.create_connection(("127.0.0.1", self.server.upstream)) as upstream:
            threading.Thread(target=self._pass_down, args=[upstream], daemon=True).start()
            for packet, body in _packets(self.request):
                verdict = "pass"
                if packet[0] == _SUBSCRIBE:
                    topics = list(_topics(body[2:]))
                    self.server.subscribes.append((time.monotonic(), topics))
                    verdict = self.server.decide(topics)
                if verdict == "pass":
                    upstream.sendall(packet)
                elif verdict == "refuse":
                    self._send(bytes([_SUBACK, 2 + len(topics), *body[:2], *[0x80] * len(topics)]))
                elif verdict == "hang up":
                    break
            with suppress(OSError):
                upstream.shutdown(socket.SHUT_RDWR)

    def _pass_down(self, upstream):
        for packet, body in _packets(upstream):
            is_retained = packet[0] & (0xF0 | _RETAIN) == _PUBLISH | _RETAIN
            if is_retained and (delay := self.server.late.get(next(_topics(body)))):
                threading.Timer(delay, self._send, [packet]).start()
            else:
                self._send(packet)

    def _send(self, packet):
        with self._writing, suppress(OSError):
            self.request.sendall(packet)


def _packets(sock):
    """Yield each whole packet, and the part of it after the fixed header."""
    with suppress(OSError), sock.makefile("rb") as stream:
        while len(header := stream.read(2)) == 2:
            while header[-1] & 0x80 and (more := stream.read(1)):
                header += more
            size = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(header[1:]))
            body = stream.read(size)
            yield header + body, body


def _topics(data):
    """Each topic has its length before it, and in a SUBSCRIBE its QoS after it."""
    while data:
        end = 2 + int.from_bytes(data[:2], "big")
        yield data[2:end].decode()
        data = data[end + 1 :]
