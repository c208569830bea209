"""The typed content of a `Request`. Each kind is defined beside the type of its answer."""

from __future__ import annotations

from typing import ClassVar, Generic, Tuple, TypeVar, get_args

from msgspec import Struct

A = TypeVar("A")


class Query(Struct, Generic[A], frozen=True):
    """Something that a host asks of a device. `A` is the type of the answer.

    The fields travel as `Request.arguments`, and the answer as `Reply.body`. A host repeats a
    query while no answer comes, so its handler must bear that.
    """

    # Travels as `Request.action`.
    action: ClassVar[str]

    @classmethod
    def answer_type(cls) -> type[A]:
        answer: type[A] = get_args(cls.__orig_bases__[0])[0]  # type: ignore[attr-defined]
        return answer


class LogsRequest(Query[Tuple[str, ...]], frozen=True):
    """Asks for the last lines of the agent's log."""

    action = "logs"
    lines: int = 100
