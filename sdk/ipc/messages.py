"""What crosses the store's socket. A connection's first message says what it is for.

Open -> Opened, then Call -> Answer    inference; the agent hands the connection to a worker
Attach, then Tally, Sampled or Fault   an app's live metrics; `Wanted` comes back if it samples
Sampled -> Stored                      an input that an app keeps
Ask -> Snapshot                        the agent's current metrics

A `Refusal` can take the place of any reply. Readers ignore fields that they do not know.
"""

from __future__ import annotations

from typing import Dict, Literal, Optional, Tuple, Union

from msgspec import Struct

from sdk import errors
from sdk.base.formats import check_digest, is_name
from sdk.bundle.guard import Fallback
from sdk.bundle.release import ONLY, find_member, full_name
from sdk.metrics import LAST_BUCKET, Figures
from sdk.store.reader import ExampleShapes, InstalledVersion

SOCKET_FORMAT = 1
LONGEST_REASON = 200
_MOST_CALLS = 2**40


class IpcMessage(Struct, frozen=True, tag=True, omit_defaults=True):
    pass


class Greeting(IpcMessage, frozen=True, kw_only=True, omit_defaults=False):
    # An app in a container may have a newer edgeship than the agent.
    format: int = SOCKET_FORMAT


class Subject(Struct, frozen=True, omit_defaults=True):
    """One member of the release that is deployed under the name `model`."""

    model: str
    # The hash of the member's manifest. It outlasts a release that changes only other parts.
    version: str
    member: str = ONLY

    def __post_init__(self) -> None:
        if not is_name(self.model) or not (self.member == ONLY or is_name(self.member)):
            raise ValueError(f"{self.name[:80]!r} is not a model name")
        check_digest(self.version)

    @property
    def name(self) -> str:
        return full_name(self.model, self.member)

    def within(self, installed: InstalledVersion) -> InstalledVersion | None:
        """Return this member's part of an installed version, or None if that has another."""
        member = find_member(installed.each_member(), self.member)
        return member if member is not None and member.version == self.version else None


class Open(Greeting, frozen=True):
    """Asks for one candidate of a stored version."""

    subject: Subject
    variant: str
    runtime: str
    provider: str
    threads: int
    example_shapes: ExampleShapes = {}
    # Of a guarded variant, which the worker then guards.
    fallback: Optional[Fallback] = None
    # For a stream: the worker keeps the file's own variables from one call to the next.
    remembers: bool = False

    def __post_init__(self) -> None:
        if self.threads < 1:
            raise ValueError(f"cannot run on {self.threads} threads")

    @property
    def key(self) -> Tuple[object, ...]:
        return self.subject, self.variant, self.runtime, self.provider, self.threads, self.fallback


class Opened(IpcMessage, frozen=True):
    # Tells one worker from the next, so that its crash counts once however many callers see it.
    worker: str
    # Seconds after which a call has certainly been answered, refused or ended.
    patience: float
    # False from an agent that knows no streams, which would forget the variables in silence.
    remembers: bool = False


class Placed(Struct, frozen=True, array_like=True):
    """Where a tensor lies in the sender's shared memory."""

    name: str
    dtype: str
    shape: Tuple[int, ...]
    offset: int
    size: int


class Call(IpcMessage, frozen=True):
    """A call's inputs. Like `Answer`, it carries a descriptor when the sender has new memory."""

    tensors: Tuple[Placed, ...]


class Answer(IpcMessage, frozen=True):
    tensors: Tuple[Placed, ...]
    # As in `Unchecked`, for a call outside the checked range.
    unchecked: Optional[str] = None
    unguarded: bool = False


class Refusal(IpcMessage, frozen=True):
    # The name of a class in `sdk.errors`.
    kind: str
    text: str

    @classmethod
    def of(cls, error: errors.EdgeError) -> Refusal:
        known = next(each for each in type(error).__mro__ if each.__module__ == errors.__name__)
        return cls(known.__name__, str(error)[:4000])

    def error(self) -> errors.EdgeError:
        kind = getattr(errors, self.kind, None)
        if isinstance(kind, type) and issubclass(kind, errors.EdgeError):
            return kind(self.text)
        return errors.EdgeError(self.text)


class Running(Struct, frozen=True, order=True):
    """A version that an app has loaded."""

    model: str
    version: str

    def __post_init__(self) -> None:
        Subject(self.model, self.version)


class Attach(Greeting, frozen=True):
    """Starts an app's metrics. It may carry the crash note's descriptor, and may be repeated."""

    # The app can sample its calls. An older one takes any reply for a refusal.
    samples: bool = False
    # What the app has loaded from this store. An older one does not say.
    running: Optional[Tuple[Running, ...]] = None


class Tally(IpcMessage, frozen=True):
    """Calls since the last tally."""

    subject: Subject
    # Answered calls, by their bucket in `sdk.metrics`.
    latencies: Dict[int, int] = {}
    refused: int = 0
    errors: int = 0
    checked: int = 0
    nans: int = 0
    # As in `Figures`. They are not among `latencies`.
    unchecked_calls: int = 0
    unguarded_calls: int = 0
    unchecked_reason: Optional[str] = None
    # The app's sdk knows of guards.
    guards: bool = False
    # The release that the app runs. Calls to a shared member prove nothing about another release.
    release: Optional[str] = None

    @property
    def calls(self) -> int:
        return sum(self.latencies.values()) + self.errors + self.unchecked_calls

    def __post_init__(self) -> None:
        if len(self.unchecked_reason or "") > LONGEST_REASON:
            raise ValueError("a reason is too long")
        counts = [self.refused, self.errors, self.checked, self.nans]
        counts += (self.unchecked_calls, self.unguarded_calls, *self.latencies.values())
        if not all(0 <= count < _MOST_CALLS for count in counts) or self.nans > self.checked:
            raise ValueError("a count is out of range")
        if not all(0 <= bucket <= LAST_BUCKET for bucket in self.latencies):
            raise ValueError("a latency is out of range")


class Fault(IpcMessage, frozen=True):
    """A failure that is the version's own. It has no text: a runtime's errors quote inputs."""

    subject: Subject
    kind: Literal["crash", "error", "nan"]
    worker: Optional[str] = None


# An ordinary call, one that the app keeps, or one of the `FAILURES`.
SampleKind = Literal["call", "kept", "crash", "error", "nan"]
FAILURES = ("crash", "error", "nan")


class Sampled(IpcMessage, frozen=True):
    """A copy of one live call. Its descriptor is the shared memory that holds the tensors."""

    subject: Subject
    kind: SampleKind
    # The variant that the app runs.
    variant: Optional[str] = None
    # The input was outside the checked range, so the outputs are normally the fallback's.
    unchecked: bool = False
    # How long the call took.
    seconds: float = 0.0
    # The worker that crashed.
    worker: Optional[str] = None
    inputs: Tuple[Placed, ...] = ()
    outputs: Tuple[Placed, ...] = ()

    def __post_init__(self) -> None:
        if not 0 <= self.seconds < _MOST_CALLS:
            raise ValueError("a sample's time is out of range")


class Stored(IpcMessage, frozen=True):
    """A kept input is on the disk. It came as one tensor, which held its capture's file."""


class Wanted(IpcMessage, frozen=True):
    """How many calls the agent wants sampled. With no subject, it says only that it takes them."""

    subject: Optional[Subject] = None
    per_second: float = 0.0


class Ask(Greeting, frozen=True):
    pass


class Snapshot(IpcMessage, frozen=True):
    figures: Dict[str, Figures]


FromApp = Union[Open, Call, Attach, Tally, Sampled, Fault, Ask]
ToApp = Union[Opened, Answer, Refusal, Snapshot, Stored, Wanted]
