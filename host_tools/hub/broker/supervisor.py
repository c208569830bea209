"""Keeps the hub's own Mosquitto running, with the current rules and revocations.

Mosquitto checks a certificate only in the handshake, and says nothing when it withholds a retained
message. So a thread disconnects any client whose certificate is revoked, or whose login's rules
have changed since it connected.
"""

import logging
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from host_tools.fleet.home import PRIVATE
from host_tools.hub.broker.access import Rules, changed_logins, render_rules
from host_tools.hub.broker.certificates import read_revocations, serial_of
from host_tools.hub.broker.mosquitto import ClientConnection, Mosquitto, find_mosquitto
from host_tools.hub.config import MosquittoSettings
from sdk.base.backoff import Backoff
from sdk.base.files import write_atomically
from sdk.errors import EdgeError, InputError, TrustError
from sdk.limits import KIB, MAX_MESSAGE_BYTES, MIB
from sdk.protocol.broker import Broker

log = logging.getLogger("edgeship")

_CHECK_SECONDS = 0.25
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 30
# A Mosquitto that has run for this long did not fail at its start.
_STABLE_SECONDS = 60
_SETTINGS = f"""\
certfile server.pem
keyfile server.key
cafile authority.pem
crlfile revoked.pem
tls_version tlsv1.3
require_certificate true
use_identity_as_username true
allow_anonymous false
acl_file access.conf
# Or all that an operator has published would vanish with their key's revocation.
check_retain_source false
# The hub restores what is retained. Mosquitto would write all of it for each change.
persistence false
max_packet_size {MAX_MESSAGE_BYTES + 8 * KIB}
max_queued_messages 10000
max_queued_bytes {32 * MIB}
set_tcp_nodelay true
sys_interval 0
log_dest stderr
log_timestamp false
"""


class BrokerSupervisor:
    """The constructor starts Mosquitto. `broker` is the hub's own login to it."""

    def __init__(
        self, settings: MosquittoSettings, broker: Broker, folder: Path, rules: Rules
    ) -> None:
        self._program = find_mosquitto(settings.program)
        self._broker, self._folder, self._rules = broker, folder, rules
        self._authority = broker.inlined().ca or ""
        self._list_number, self._revoked = -1, frozenset[int]()
        # When each login's rules last changed.
        self._changed_at: dict[str, float] = {}
        self._backoff = Backoff(_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
        folder.mkdir(mode=0o700, exist_ok=True)
        self._write_files(settings)
        self._mosquitto = Mosquitto(self._program, folder)
        self._started_at = time.monotonic()
        self._closing = threading.Event()
        self._thread = threading.Thread(
            target=self._disconnect_outdated, name="supervisor", daemon=True
        )
        self._thread.start()

    def admit(self, rules: Rules) -> None:
        if changed := changed_logins(self._rules, rules):
            self._write("access.conf", render_rules(rules))
            self._rules = rules
            self._reload()
            self._changed_at.update(dict.fromkeys(changed, self._mosquitto.reloaded_at))

    def revoke(self, revocation_list: bytes) -> None:
        """Apply a revocation list, if the authority signed it and it is newer than the last."""
        if self._save_revocations(revocation_list):
            self._reload()

    @property
    def needs_restart(self) -> bool:
        """Whether Mosquitto has ended, and the backoff after its last start is over."""
        return not self._mosquitto.running and self._backoff.is_over(time.monotonic())

    def restart(self, rules: Rules) -> None:
        now = time.monotonic()
        self._mosquitto.stop()
        self._write("access.conf", render_rules(rules))
        self._rules = rules
        self._backoff.begin(now, reset=now - self._started_at > _STABLE_SECONDS)
        self._started_at = now
        log.warning("Mosquitto has ended, and is started again.")
        try:
            self._mosquitto = Mosquitto(self._program, self._folder)
        except (EdgeError, OSError) as error:
            log.error("%s", error)

    def close(self) -> None:
        self._closing.set()
        self._mosquitto.stop()
        self._thread.join()

    def _reload(self) -> None:
        if not self._mosquitto.reload():
            # Old rules must not stay in force. The restart loads the new ones.
            self._mosquitto.stop()

    def _disconnect_outdated(self) -> None:
        while not self._closing.wait(_CHECK_SECONDS):
            mosquitto = self._mosquitto
            for client_id, connection in mosquitto.connections().items():
                if self._is_outdated(connection) and mosquitto.running:
                    self._disconnect(client_id)

    def _is_outdated(self, connection: ClientConnection) -> bool:
        login, since = connection
        # The login of an earlier hub config.
        if login.startswith("hub-") and login not in self._rules:
            return True
        return since < self._changed_at.get(login, since) or serial_of(login) in self._revoked

    def _disconnect(self, client_id: str) -> None:
        """Disconnect a client by connecting with its id, which makes an MQTT broker drop it."""
        client = Client(CallbackAPIVersion.VERSION2, client_id, reconnect_on_failure=False)
        client.tls_set_context(self._broker.tls_context())

        def on_connect(*_: object) -> None:
            client.disconnect()

        client.on_connect = on_connect
        try:
            client.connect(self._broker.host, self._broker.port, keepalive=10)
            client.loop_forever()
        except (OSError, ValueError) as error:
            log.warning("A connection could not be cut, and is held to the new rules: %s", error)

    def _write_files(self, settings: MosquittoSettings) -> None:
        lines = ["# Written by `edge hub` at each start."]
        if sys.platform != "win32" and os.geteuid() == 0:
            log.warning("The hub runs as root, and so does Mosquitto. Neither needs to.")
            lines.append("user root")  # Or it would become a user who cannot read these files.
        lines.append(f"listener {settings.port} {settings.interface or ''}".strip())
        self._write("mosquitto.conf", "\n".join([*lines, _SETTINGS]))
        self._write("server.pem", settings.certificate)
        self._write("server.key", settings.private_key)
        self._write("authority.pem", self._authority)
        self._write("access.conf", render_rules(self._rules))
        with suppress(FileNotFoundError, TrustError):  # The fleet may have a new authority.
            self._save_revocations((self._folder / "revoked.der").read_bytes())
        try:
            self._save_revocations(settings.revocation_list)
        except TrustError as cause:
            raise InputError(f"In the config, {cause}. Run `edge hub init` again.") from cause

    def _save_revocations(self, data: bytes) -> bool:
        found = read_revocations(data, self._authority)
        if found.number <= self._list_number:
            return False
        write_atomically(self._folder / "revoked.der", data, PRIVATE)
        self._write("revoked.pem", found.pem)
        self._list_number, self._revoked = found.number, found.serials
        return True

    def _write(self, name: str, text: str) -> None:
        write_atomically(self._folder / name, text.encode(), PRIVATE)
