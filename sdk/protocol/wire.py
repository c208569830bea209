"""Messages to bytes and back. What comes back has been verified, or is refused."""

from __future__ import annotations

from typing import Collection, NamedTuple, TypeVar

import msgspec

from sdk.base.formats import decode_versioned
from sdk.bundle.signing import EVERYONE, Scope, Signed, SigningKey
from sdk.errors import TrustError
from sdk.limits import PIECE_BYTES
from sdk.protocol.messages import PROTOCOL_FORMAT, Message

M = TypeVar("M", bound=Message)
_PIECE_HEADER_BYTES = 36


def encode(document: Message | Signed) -> bytes:
    return msgspec.json.encode(document, order="deterministic")


def decode(data: bytes, kind: type[M]) -> M:
    return decode_versioned(data, kind, PROTOCOL_FORMAT, f"the {kind.kind}", TrustError)


def sign(message: Message, key: SigningKey, fleet: str, device: str = EVERYONE) -> Signed:
    """Sign a message to `device`, or from it."""
    return key.sign(Scope(message.kind, fleet, device), encode(message).decode())


def verify(
    signed: Signed | bytes,
    kind: type[M],
    trusted: Collection[str],
    fleet: str,
    device: str = EVERYONE,
) -> M:
    if not isinstance(signed, Signed):
        signed = decode_versioned(signed, Signed, PROTOCOL_FORMAT, f"the {kind.kind}", TrustError)
    return decode(signed.verified(Scope(kind.kind, fleet, device), trusted), kind)


class Piece(NamedTuple):
    """Part of a blob. It needs no signature: its hash is known before it is asked for."""

    blob: str
    number: int
    data: bytes

    @property
    def size_on_link(self) -> int:
        return _PIECE_HEADER_BYTES + len(self.data)

    def encode(self) -> bytes:
        return bytes.fromhex(self.blob) + self.number.to_bytes(4, "big") + self.data

    @classmethod
    def decode(cls, payload: bytes) -> Piece:
        if not 0 < len(payload) - _PIECE_HEADER_BYTES <= PIECE_BYTES:
            raise TrustError(f"a piece cannot be {len(payload)} bytes long")
        return cls(payload[:32].hex(), int.from_bytes(payload[32:36], "big"), payload[36:])
