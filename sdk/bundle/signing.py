"""Ed25519 signatures. Each covers the exact bytes, their kind, the fleet and the addressee."""

from __future__ import annotations

import hashlib
import warnings
from typing import Collection, NamedTuple

from msgspec import Struct

from sdk.errors import TrustError

with warnings.catch_warnings():  # JetPack 5 has only Python 3.8, so its users cannot heed that.
    warnings.filterwarnings("ignore", "Python 3.[0-9]+ is no longer supported")
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.asymmetric import ed25519

EVERYONE = "*"


class Scope(NamedTuple):
    """What a signature is good for. Used anywhere else, it does not verify."""

    kind: str
    fleet: str
    addressee: str = EVERYONE


class Signed(Struct, frozen=True):
    payload: str
    # The signer's public key, in hexadecimal.
    key: str
    signature: bytes

    def verified(self, scope: Scope, trusted: Collection[str]) -> bytes:
        """The payload, if one of the `trusted` keys signed it for `scope`."""
        if self.key not in trusted:
            raise TrustError(f"the {scope.kind} is signed by unknown key {fingerprint(self.key)}")
        try:
            key = ed25519.Ed25519PublicKey.from_public_bytes(bytes.fromhex(self.key))
            key.verify(self.signature, _covered_bytes(scope, self.payload))
        except (InvalidSignature, ValueError):
            raise TrustError(
                f"the {scope.kind}'s signature does not hold: it was altered, or is meant for "
                "another device or fleet"
            ) from None
        return self.payload.encode()


class SigningKey:
    """A private key. Its `repr` shows nothing secret."""

    def __init__(self, secret: str | None = None) -> None:
        """Open the key with this hexadecimal secret, or make a new one."""
        self._key = (
            ed25519.Ed25519PrivateKey.generate()
            if secret is None
            else ed25519.Ed25519PrivateKey.from_private_bytes(bytes.fromhex(secret))
        )
        self.public = self._key.public_key().public_bytes_raw().hex()

    def reveal(self) -> str:
        return self._key.private_bytes_raw().hex()

    def sign(self, scope: Scope, payload: str) -> Signed:
        return Signed(payload, self.public, self._key.sign(_covered_bytes(scope, payload)))


def fingerprint(public_key: str) -> str:
    return hashlib.sha256(public_key.encode()).hexdigest()[:12]


def _covered_bytes(scope: Scope, payload: str) -> bytes:
    return "\0".join(("edgeship", *scope, payload)).encode()
