"""The deploy options that a device obeys.

Code passes them around as one policy. Messages and stored files hold them as flat fields.
"""

from __future__ import annotations

from typing import Any, Callable, Optional, Type, TypeVar

from msgspec import Struct, defstruct
from msgspec.structs import asdict, fields, replace

from sdk.errors import InputError
from sdk.runtimes.backends import ACCELERATORS

P = TypeVar("P", bound="RacePolicy")
S = TypeVar("S", bound=Struct)


class RacePolicy(Struct, frozen=True, kw_only=True):
    """The options that are stored with a version.

    A rollback or a repair restores them, and a change to one of them runs the race again.
    """

    # The provider that the model must run on.
    require: Optional[str] = None
    # No candidate may use more CPU threads, in an app or in the agent.
    max_threads: Optional[int] = None

    @classmethod
    def of(cls: Type[P], record: Struct) -> P:
        """Read the policy from the flat fields of an entry or an installed version."""
        return cls(**{name: getattr(record, name) for name in cls.__struct_fields__})

    def applied_to(self, record: S) -> S:
        """Return a copy of `record` that has this policy in its flat fields."""
        return replace(record, **asdict(self))


class RunPolicy(RacePolicy, frozen=True, kw_only=True):
    """All the options of an entry. Those declared here hold for that entry only."""

    allow_interface_change: bool = False
    # A median latency beyond this, soon after the switch, rolls the device back.
    max_latency_ms: Optional[float] = None

    def check(self) -> None:
        """Raise `InputError` for a value that the user must correct."""
        latency, threads = self.max_latency_ms, self.max_threads
        if latency is not None and not 0 < latency < float("inf"):
            raise InputError(f"--max-latency is {latency:g}. Give milliseconds, above 0.")
        if threads is not None and not (isinstance(threads, int) and 0 < threads < 2**16):
            raise InputError(f"--max-threads is {threads}. Give a number of threads, 1 or more.")
        if self.require is not None and self.require not in ACCELERATORS:
            choices = ", ".join(ACCELERATORS)
            raise InputError(f"--require is {self.require!r}. Give one of: {choices}.")


def with_fields_of(policy: Type[RacePolicy]) -> Callable[[Type[S]], Type[S]]:
    """Give a struct a flat field for each option of `policy`.

    A struct declares an option itself only to keep the field where a released format has it.
    """

    def extend(record: Type[S]) -> Any:
        added = [
            (each.name, each.type, each.default)
            for each in fields(policy)
            if each.name not in record.__struct_fields__
        ]
        if not added:
            return record
        return defstruct(
            record.__name__,
            added,
            bases=(record,),
            module=record.__module__,
            kw_only=True,
        )

    return extend
