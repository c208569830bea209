"""The settings with which a host or a device reaches a broker."""

from __future__ import annotations

import base64
import re
import ssl
import tempfile
from pathlib import Path
from typing import Any, Callable, Optional
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import replace

from sdk.base.network import client_context, is_loopback
from sdk.base.text import read_text_file
from sdk.bundle.signing import SigningKey
from sdk.errors import InputError

# Where, on a device's loopback, a host's ssh tunnel ends.
TUNNEL_PORT = 18830
_PORTS = {"mqtt": 1883, "mqtts": 8883}
# With fleet, device and channel after it, a topic stays within AWS IoT's seven slashes.
_PREFIX = re.compile(r"[\w.-]{1,32}(/[\w.-]{1,32}){0,3}", re.ASCII)
_ALPN = re.compile(r"[!-~]{1,255}")
# What PKCS #8 puts before the 32 bytes of an Ed25519 key (RFC 8410).
_ED25519_HEADER = bytes.fromhex("302e020100300506032b657004220420")


class Broker(Struct, frozen=True, omit_defaults=True):
    url: str
    prefix: str = "edgeship"
    username: Optional[str] = None
    password: Optional[str] = None
    # `ca`, `certificate` and `private_key` are each PEM text or the path of a PEM file. Without
    # `ca`, the system's certificate authorities are trusted.
    ca: Optional[str] = None
    certificate: Optional[str] = None
    private_key: Optional[str] = None
    # The name that the broker's certificate must bear, if that is not the URL's host.
    server_name: Optional[str] = None
    allow_plaintext: bool = False
    keepalive: int = 120
    # The broker's limit for one connection, such as 50 on AWS IoT. A host then opens several.
    max_subscriptions: Optional[int] = None
    # The protocol to name in the TLS handshake. AWS IoT needs "x-amzn-mqtt-ca" on port 443.
    alpn: Optional[str] = None

    def __repr__(self) -> str:
        return f"Broker({self.url!r})"

    @classmethod
    def on_loopback(cls, port: int) -> Broker:
        return cls(f"mqtt://127.0.0.1:{port}")

    @property
    def host(self) -> str:
        return urlsplit(self.url).hostname or ""

    @property
    def port(self) -> int:
        parts = urlsplit(self.url)
        return parts.port or _PORTS[parts.scheme]

    @property
    def uses_tls(self) -> bool:
        return urlsplit(self.url).scheme == "mqtts"

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.host)

    @property
    def is_tunnel(self) -> bool:
        return self.is_loopback and self.port == TUNNEL_PORT

    @property
    def has_quotas(self) -> bool:
        """A broker that limits the number of subscriptions is taken to limit their rate too."""
        return self.max_subscriptions is not None

    @property
    def has_login(self) -> bool:
        return bool(self.username or self.certificate)

    def with_login(self, certificate: str, key: SigningKey) -> Broker:
        """Return a copy that logs in with a certificate which was issued for `key`."""
        return replace(self, certificate=certificate, private_key=private_key_pem(key))

    def at(self, folder: Path) -> Broker:
        """Return a copy whose PEM paths are resolved against `folder`."""
        return self._with_pems(lambda pem: pem if _is_inline(pem) else str(folder / pem))

    def inlined(self) -> Broker:
        """Return a copy with the text of its PEM files, which works on another computer."""
        return self.check()._with_pems(_pem)

    def _with_pems(self, change: Callable[[str], str]) -> Broker:
        ca, certificate, key = (
            pem and change(pem) for pem in (self.ca, self.certificate, self.private_key)
        )
        return replace(self, ca=ca, certificate=certificate, private_key=key)

    def check(self) -> Broker:
        """Refuse settings that cannot work, or that would quietly be unsafe."""
        # The error does not quote the URL, which may hold a password.
        if "@" in self.url or "?" in self.url:
            raise InputError("The broker's URL may not hold a user or password. Give them apart.")
        try:
            valid = bool(urlsplit(self.url).scheme in _PORTS and self.host and self.port)
        except ValueError:
            valid = False
        if not valid or urlsplit(self.url).path.strip("/"):
            raise InputError(f"{self.url!r} is not a broker's URL. Write mqtts://HOST[:PORT].")
        if not (self.uses_tls or self.is_loopback or self.allow_plaintext):
            raise InputError(
                f"{self.url} would send models and passwords unencrypted. Use mqtts://, or say so "
                "with --allow-plaintext (`allow_plaintext = true` in an agent's config)."
            )
        if not self.uses_tls and (
            self.ca or self.certificate or self.private_key or self.server_name
        ):
            raise InputError(f"Certificates have no effect on {self.url}. Use mqtts://.")
        if self.alpn is not None and not (self.uses_tls and _ALPN.fullmatch(self.alpn)):
            raise InputError(
                f"ALPN {self.alpn!r} cannot be used at {self.url}. Use mqtts:// and one protocol "
                "name, such as x-amzn-mqtt-ca."
            )
        if self.private_key and not self.certificate:
            raise InputError("A private key needs its client certificate. Give both.")
        if self.password and not self.username:
            raise InputError("A broker's password needs a user name. Give both.")
        if not _PREFIX.fullmatch(self.prefix):
            raise InputError(
                f"{self.prefix!r} cannot be a topic prefix. Use up to four words joined by '/'."
            )
        if not 2 <= self.keepalive <= 1200:
            raise InputError(f"A keepalive of {self.keepalive} s is not within 2 to 1200.")
        if self.max_subscriptions is not None and self.max_subscriptions < 20:
            raise InputError(
                f"edgeship needs 20 subscriptions on a connection, and the limit is "
                f"{self.max_subscriptions}. Raise it, or use another broker. EMQX's Serverless "
                "plan has a fixed limit of 10."
            )
        if self.uses_tls:
            self.tls_context()
        return self

    def tls_context(self) -> ssl.SSLContext:
        try:
            context = client_context(_pem(self.ca) if self.ca else None)
            if self.server_name:
                _expect_name(context, self.server_name)
            if self.alpn:
                context.set_alpn_protocols([self.alpn])
            if self.certificate:
                with tempfile.TemporaryDirectory() as folder:  # `ssl` takes these only as a file.
                    chain = Path(folder, "client.pem")
                    chain.write_text(f"{_pem(self.certificate)}\n{_pem(self.private_key)}")
                    context.load_cert_chain(chain, password=lambda: "")
        except (OSError, ValueError, TypeError) as cause:
            raise InputError(
                f"Cannot load the broker's certificates: {str(cause).rstrip('.')}. They must be "
                "PEM, and the key must match the certificate and have no passphrase."
            ) from cause
        return context


def private_key_pem(key: SigningKey) -> str:
    body = base64.b64encode(_ED25519_HEADER + bytes.fromhex(key.reveal())).decode()
    return f"-----BEGIN PRIVATE KEY-----\n{body}\n-----END PRIVATE KEY-----\n"


def _expect_name(context: ssl.SSLContext, name: str) -> None:
    """Make `context` verify `name`. paho has no setting for a name other than the host's."""
    wrap = context.wrap_socket

    def wrap_for_name(sock: Any, **options: Any) -> ssl.SSLSocket:
        return wrap(sock, **{**options, "server_hostname": name})

    context.wrap_socket = wrap_for_name  # type: ignore[method-assign,assignment]


def _is_inline(source: str) -> bool:
    return "-----BEGIN" in source


def _pem(source: str | None) -> str:
    if source is None:
        return ""
    if not _is_inline(source) and (len(source) > 1024 or "\n" in source):
        # The error does not quote the text, which may be a key.
        raise ValueError("one has no BEGIN line")
    text = source if _is_inline(source) else read_text_file(Path(source))
    return text.encode("ascii", "ignore").decode()
