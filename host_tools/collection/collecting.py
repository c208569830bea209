"""`collect`: chooses among the devices' captures, and brings them back."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from host_tools.collection.download import DamagedError, Download
from host_tools.collection.sample_folder import (
    IF_BGR,
    IF_RGB,
    UNUSABLE,
    SampleFolder,
    open_sample_folder,
)
from host_tools.connection.routes import connect
from host_tools.connection.session.peer import Peer
from host_tools.connection.session.session import Session
from host_tools.fleet.home import Fleet
from host_tools.fleet.selection import select_devices
from sdk.base.formats import AGENT, is_shadow
from sdk.base.progress import Progress, ignore_progress
from sdk.base.text import format_size, one_line, suggest
from sdk.bundle.release import full_name, split_name
from sdk.captures.capture import Capture
from sdk.captures.record import DISAGREED, KINDS, UNCERTAIN, Held
from sdk.errors import EdgeError, InputError, TrustError
from sdk.limits import MAX_CAPTURE_FOLDER_BYTES
from sdk.protocol.features import COLLECTION
from sdk.protocol.records import COLLECT

# Deleting in batches saves requests, and small ones make room on the device soon.
_DELETED_AT_ONCE = 16


@dataclass(frozen=True)
class CollectedSample:
    path: Path
    # The model, or a member of a release such as "ocr/rec".
    model: str
    # "kept", "disagreed" or "uncertain".
    kind: str
    reason: str


@dataclass(frozen=True)
class DeviceCollection:
    name: str
    # What this run added to the folder.
    samples: tuple[CollectedSample, ...]
    # How many of the chosen kinds still wait on the device, or None if it could not be asked.
    left: int | None
    bytes_received: int
    # Why the device could not be asked, or why collecting from it stopped short.
    error: str | None
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Collection:
    model: str
    folder: Path
    # The devices that have the model, or captures of it.
    devices: tuple[DeviceCollection, ...]


def collect(
    name: str,
    output: str | os.PathLike[str],
    *,
    uncertain: bool = False,
    disagreed: bool = False,
    max: int | None = None,
    target: str | None = None,
    devices: Sequence[str] = (),
    tags: Mapping[str, str] | None = None,
    progress: Progress = ignore_progress,
) -> Collection:
    """Move the inputs that devices hold for a model into `output`, a folder for `samples`.

    `name` is a model, a release, or a member such as "ocr/rec". By default every kind comes, and
    `uncertain` and `disagreed` choose only those. With `max`, kept inputs come first, and the
    devices take turns. A device deletes an input once it is on this disk. A device that fails has
    an `error` in the result, and calling again resumes. It needs the right to collect.
    """
    if max is not None and max < 1:
        raise InputError(f"--max is {max}. Give 1 or more.")
    kinds = [DISAGREED] * disagreed + [UNCERTAIN] * uncertain or KINDS
    fleet = Fleet.open()
    chosen = select_devices(fleet, devices, target, tags or {})
    fleet.require_right(COLLECT)
    with connect(fleet, chosen, progress) as session:
        peers = _holders(session, name, is_narrowed=bool(target or devices or tags))
        with open_sample_folder(output, name) as folder:
            sources = [_Source(peer, Download(session, peer), folder) for peer in peers]
            for source in sources:
                progress(f"{source.name}: listing its captures")
                source.survey(name, kinds)
            wanted = {id(each) for each in _in_turns(sources)[:max]}
            for source in sources:
                source.collect([each for each in source.new if id(each) in wanted], progress)
    return Collection(name, folder.root, tuple(source.result() for source in sources))


@dataclass
class _Source:
    """One device, and how far collecting from it has got."""

    peer: Peer
    download: Download
    folder: SampleFolder
    new: list[Held] = field(default_factory=list)
    # On this disk already, and still to be deleted on the device.
    safe: list[Held] = field(default_factory=list)
    samples: list[CollectedSample] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    left: int | None = None
    error: str | None = None

    @property
    def name(self) -> str:
        return self.peer.device.name

    def survey(self, model: str, kinds: Sequence[str]) -> None:
        if self.peer.report is not None and not self.peer.has(COLLECTION):
            self.error = f"Its agent is too old. Upgrade it with `edge device add {self.name}`."
            return
        with self._noting_failure():
            held = [each for kind in kinds for each in self.download.listed(model, kind)]
            # A folder may fill again while it is listed.
            if sum(each.size for each in held) > 2 * MAX_CAPTURE_FOLDER_BYTES:
                raise TrustError("It lists more captures than a device may hold.")
            for each in held:
                (self.safe if self.folder.has(each) else self.new).append(each)
            self.left = len(self.new)

    def collect(self, captures: Sequence[Held], progress: Progress) -> None:
        total = format_size(sum(each.size for each in captures))

        def show() -> None:
            progress(f"{self.name}: received {format_size(self.download.received)} of {total}")

        with self._noting_failure():
            for held in captures:
                try:
                    data = self.download.fetch(held, self.folder.partial(held), show)
                except DamagedError:
                    self.notes.append(
                        f"A {held.kind} input was damaged on the device, and is lost."
                    )
                    self._settle(held)
                else:
                    self._take(held, data)
                self._delete(at_least=_DELETED_AT_ONCE)
            self._delete(at_least=1)

    def result(self) -> DeviceCollection:
        samples, notes = tuple(self.samples), tuple(self.notes)
        return DeviceCollection(
            self.name, samples, self.left, self.download.received, self.error, notes
        )

    def _take(self, held: Held, data: bytes | None) -> None:
        """`data` is None if the capture has given way to a newer one, or another host took it."""
        if data is not None:
            try:
                capture = Capture.decode(data)
                if (capture.about.model, capture.about.kind) != (held.model, held.kind):
                    raise TrustError("the capture is not what its name says.")
            except TrustError as error:
                self.error = f"{held.file_name} stays on the device: {one_line(error)}"
                self.folder.partial(held).unlink()
                return
            path = self.folder.add(self.name, held, capture)
            self.samples.append(CollectedSample(path, held.model, held.kind, capture.about.reason))
            if path.parent.name == UNUSABLE:
                self.notes.append(f"{path} holds NaN, so it is kept apart from the samples.")
            elif not capture.about.has_channel_order:
                self._note_unordered(self.folder.place(held))
        self._settle(held)

    def _note_unordered(self, folder: Path) -> None:
        note = (
            f"The app kept frames without their order of channels. Each is in {folder / IF_RGB} "
            f"and in {folder / IF_BGR}. Move the one with the right colours to {folder}."
        )
        if note not in self.notes:
            self.notes.append(note)

    def _settle(self, held: Held) -> None:
        self.folder.partial(held).unlink(missing_ok=True)
        self.safe.append(held)
        self.left = (self.left or 1) - 1

    def _delete(self, at_least: int) -> None:
        while len(self.safe) >= at_least:
            self.download.delete(self.safe[:_DELETED_AT_ONCE])
            del self.safe[:_DELETED_AT_ONCE]

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """One device's trouble does not stop the others."""
        try:
            yield
        except EdgeError as error:
            self.error = one_line(error)


def _in_turns(sources: Sequence[_Source]) -> list[Held]:
    """Order all new captures by their kind, and then so that the devices take turns."""
    ranked = (
        (rank, place, each)
        for source in sources
        for rank, kind in enumerate(KINDS)
        for place, each in enumerate(it for it in source.new if it.kind == kind)
    )
    return [each for _, _, each in sorted(ranked)]


def _holders(session: Session, name: str, *, is_narrowed: bool) -> list[Peer]:
    names = {device: set(_names_on(peer)) - {AGENT} for device, peer in session.peers.items()}
    if holders := [session.peers[device] for device in names if name in names[device]]:
        return holders
    known = sorted(each for each in set().union(*names.values()) if not is_shadow(each))
    nobody = "None of the chosen devices" if is_narrowed else "No device"
    advice = suggest(name, known) if known else "Start with `edge deploy MODEL`."
    raise InputError(f"{nobody} has {name!r}, or inputs for it. {advice}")


def _names_on(peer: Peer) -> Iterator[str]:
    yield from (model for model, known in peer.entries.items() if known.entry.version)
    for waiting in peer.report.captures if peer.report else ():
        yield from (waiting.model, split_name(waiting.model)[0])
    for model, reported in peer.report.models.items() if peer.report else ():
        if reported.active is not None:
            yield model
            yield from (full_name(model, member) for member in reported.active.members)
