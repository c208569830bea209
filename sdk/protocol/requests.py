"""The typed content of a `Request`. Each kind is defined beside the type of its answer."""

from __future__ import annotations

import secrets
from typing import Any, ClassVar, Generic, Optional, Tuple, TypeVar, Union, get_args

from msgspec import Struct, field

from sdk.store.log import LogPage, Place

A = TypeVar("A")


class Query(Struct, Generic[A], frozen=True):
    """Something that a host asks of a device. `A` is the type of the answer.

    The fields travel as `Request.arguments`, and the answer as `Reply.body`. A host repeats a
    query while no answer comes, so its handler must bear that.
    """

    # Travels as `Request.action`.
    action: ClassVar[str]
    # The right that the asker's key needs, beyond being a deploy key.
    right: ClassVar[Optional[str]] = None
    # Whether the answer travels as MessagePack that is encrypted to the asker's key.
    is_sealed: ClassVar[bool] = False

    @classmethod
    def answer_type(cls) -> type[A]:
        answer: type[A] = get_args(cls.__orig_bases__[0])[0]  # type: ignore[attr-defined]
        return answer


class Outcome(Struct, frozen=True, kw_only=True):
    """How far a device has got with an `Order`."""

    activity: str = ""
    done: bool = False
    # Why the work stopped short.
    error: Optional[str] = None

    @property
    def rows(self) -> tuple[Any, ...]:
        """The results that follow those received, as many as fit in a message."""
        raise NotImplementedError


class Order(Query[A], frozen=True, kw_only=True):
    """Asks for slow work. A host repeats it until the `Outcome` that answers it is done."""

    id: str = field(default_factory=lambda: secrets.token_hex(8))
    # How many rows the host has already.
    received: int = 0
    cancel: bool = False


class LogsRequest(Query[Union[LogPage, Tuple[str, ...]]], frozen=True, omit_defaults=True):
    """Asks for the last lines of the agent's log. An old agent answers with bare lines."""

    action = "logs"
    lines: int = 100
    # False from an old host, which takes only bare lines.
    paged: bool = False
    # Leaves out the lines that are older than this.
    seconds: Optional[float] = None
    # Asks for the lines that follow a page, whatever the fields above say.
    after: Optional[Place] = None
