"""How hosts ask the hub for its history, and hand it theirs."""

from typing import TypeVar

import msgspec
import zstandard

from host_tools.fleet.events.types import Query
from sdk.base.formats import is_name
from sdk.bundle.signing import Signed
from sdk.errors import TrustError
from sdk.limits import MAX_HISTORY_BYTES, MIB
from sdk.protocol.messages import Message
from sdk.protocol.topics import Topics

T = TypeVar("T")


def history_topic(topics: Topics) -> str:
    """It is among the echoes, since a broker's rules let a watch key write nowhere else."""
    return topics.echo("_history")


class HistoryRequest(Message, frozen=True):
    """Signed by a deploy key or a watch key. With neither field below, it is only a greeting."""

    kind = "history request"
    client: str
    id: str
    query: Query | None = None
    # Packed records for the hub to add, which only a deploy key may send.
    records: bytes | None = None

    def __post_init__(self) -> None:
        if not is_name(self.client):
            raise ValueError(f"{self.client[:80]!r} cannot name a client")


class HistoryAnswer(Message, frozen=True):
    """One part of the packed `Found`. The hub signs it."""

    kind = "history answer"
    id: str
    # The identity of the hub's history.
    history: str = ""
    part: int = 0
    parts: int = 1
    data: bytes = b""
    error: str | None = None


class HubGrant(Message, frozen=True):
    """The root key's word that a hub's answers are signed by `key`."""

    kind = "hub grant"
    key: str


class HistoryReply(Message, frozen=True):
    kind = "history reply"
    answer: Signed
    grant: Signed | None = None


def pack(value: object) -> bytes:
    return zstandard.compress(msgspec.msgpack.encode(value))


def unpack(data: bytes, kind: type[T]) -> T:
    plain = bytearray()
    try:
        with zstandard.ZstdDecompressor().stream_reader(data) as reader:
            while len(plain) <= MAX_HISTORY_BYTES and (chunk := reader.read(MIB)):
                plain += chunk
        return msgspec.msgpack.decode(plain, type=kind)
    except (zstandard.ZstdError, msgspec.DecodeError, RecursionError) as cause:
        raise TrustError(f"a part of the history is malformed or too large: {cause}") from cause
