"""Encrypts a secret to the holder of a signing key, so that it may lie on the broker.

The Ed25519 key is mapped to its X25519 key (RFC 7748). A sealed secret is a one-off public key,
then the ChaCha20-Poly1305 ciphertext under a key that HKDF-SHA256 derives from their exchange.
It says nothing of its sender: put it inside a signed message.
"""

from __future__ import annotations

import hashlib

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from sdk.errors import TrustError

_PRIME = 2**255 - 19
_KEY_BYTES = 32
# Each cipher key is used once.
_NONCE = bytes(12)


def seal(secret: bytes, public_key: str) -> bytes:
    """Encrypt `secret` to `public_key`, which is a `SigningKey.public`."""
    y = int.from_bytes(bytes.fromhex(public_key), "little") & (2**255 - 1)
    one_off = X25519PrivateKey.generate()
    sender = one_off.public_key().public_bytes_raw()
    try:
        reader = ((1 + y) * pow(1 - y, -1, _PRIME) % _PRIME).to_bytes(_KEY_BYTES, "little")
        shared = one_off.exchange(X25519PublicKey.from_public_bytes(reader))
    except ValueError:
        raise TrustError(f"nothing can be encrypted to the key {public_key}") from None
    return sender + _cipher(shared, sender, reader).encrypt(_NONCE, secret, None)


def unseal(sealed: bytes, private_key: str) -> bytes:
    """Decrypt a sealed secret with `private_key`, which is what `SigningKey.reveal` returns."""
    scalar = hashlib.sha512(bytes.fromhex(private_key)).digest()[:_KEY_BYTES]
    mine, sender = X25519PrivateKey.from_private_bytes(scalar), sealed[:_KEY_BYTES]
    try:
        shared = mine.exchange(X25519PublicKey.from_public_bytes(sender))
        cipher = _cipher(shared, sender, mine.public_key().public_bytes_raw())
        return cipher.decrypt(_NONCE, sealed[_KEY_BYTES:], None)
    except (InvalidTag, ValueError):
        raise TrustError("a secret is damaged, or was encrypted to another key") from None


def _cipher(shared: bytes, sender: bytes, reader: bytes) -> ChaCha20Poly1305:
    derivation = HKDF(SHA256(), _KEY_BYTES, salt=sender + reader, info=b"edgeship sealed secret")
    return ChaCha20Poly1305(derivation.derive(shared))
