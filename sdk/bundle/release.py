"""A release: the models and side files that have one name, one version and one switch.

Its document names each member's manifest and each side file by its hash, and the document's own
hash is the version. A single model without side files needs no document: its manifest stands in
that place, as agents of every age read it, and is read here as a release of one.
"""

from __future__ import annotations

from typing import Callable, Dict, Mapping, NamedTuple, Tuple, TypeVar

import msgspec
from msgspec import Struct

from sdk.base.formats import decode_versioned, is_name
from sdk.base.text import format_limit, suggest
from sdk.bundle.blob import Blob
from sdk.bundle.manifest import MANIFEST_FORMAT, Manifest, decode_manifest
from sdk.errors import BundleError, InputError, NoSuchPartError
from sdk.limits import (
    MAX_MANIFEST_BYTES,
    MAX_MEMBERS,
    MAX_SIDE_FILE_BYTES,
    MAX_SIDE_FILE_NAME_BYTES,
    MAX_SIDE_FILES,
)

T = TypeVar("T")

RELEASE_FORMAT = 2
# The name of a single model within its release. As a request, it means the only member.
ONLY = ""


class Member(NamedTuple):
    manifest: Manifest
    # The manifest as a file.
    blob: Blob

    @property
    def version(self) -> str:
        """The manifest's hash, which stays the same in every release that has this member."""
        return self.blob.sha256


class Release(Struct, frozen=True):
    version: str
    name: str
    target: str
    members: Dict[str, Member]
    files: Dict[str, Blob] = {}

    @property
    def manifests(self) -> Tuple[Blob, ...]:
        """The manifests that the document names. There are none if a manifest is the version."""
        named = (each.blob for each in self.members.values() if each.version != self.version)
        return tuple(dict.fromkeys(named))

    @property
    def blobs(self) -> Tuple[Blob, ...]:
        """The members' files and the side files, each once."""
        of_members = (blob for each in self.members.values() for blob in each.manifest.blobs)
        return tuple(dict.fromkeys((*of_members, *self.files.values())))

    @property
    def contents(self) -> Tuple[Blob, ...]:
        """All that the version's own bytes lead to: `manifests` and `blobs`."""
        return tuple(dict.fromkeys((*self.manifests, *self.blobs)))

    @property
    def private_blobs(self) -> Tuple[Blob, ...]:
        """The files that hold the user's samples."""
        goldens = (each.manifest.golden for each in self.members.values())
        return tuple(blob for golden in goldens for blob in golden.private_blobs)

    def member(self, name: str = ONLY) -> Member:
        return choose_member(self.members, self.name, name)


class _Header(Struct):
    format: int = MANIFEST_FORMAT


class _Document(Struct, frozen=True, kw_only=True):
    format: int = RELEASE_FORMAT
    name: str
    target: str
    members: Dict[str, Blob]
    files: Dict[str, Blob] = {}

    def __post_init__(self) -> None:
        if not 0 < len(self.members) <= MAX_MEMBERS:
            raise ValueError(f"a release has 1 to {MAX_MEMBERS} models, not {len(self.members)}")
        if list(self.members) != [ONLY] and not all(map(is_name, self.members)):
            raise ValueError("one of its models has no valid name")
        if any(each.size > MAX_MANIFEST_BYTES for each in self.members.values()):
            raise ValueError(f"a manifest is over the limit of {format_limit(MAX_MANIFEST_BYTES)}")
        check_side_files({name: blob.size for name, blob in self.files.items()})


def check_side_files(sizes: Mapping[str, int]) -> None:
    """Raise unless files of these names and sizes can lie in a folder on any device."""
    if len(sizes) > MAX_SIDE_FILES:
        raise InputError(
            f"There are {len(sizes)} side files, and the limit is {MAX_SIDE_FILES}. "
            "Pack some of them into one."
        )
    for name, size in sizes.items():
        if not _is_file_name(name):
            raise InputError(
                f"{name[:80]!r} cannot name a side file. Rename it, with up to "
                f"{MAX_SIDE_FILE_NAME_BYTES} bytes of text and no slash or control character."
            )
        if size > MAX_SIDE_FILE_BYTES:
            limit = format_limit(MAX_SIDE_FILE_BYTES)
            raise InputError(f"The side file {name} is over the limit of {limit}. Split it.")


def _is_file_name(name: str) -> bool:
    # A surrogate stands for a byte of a name that is not UTF-8.
    is_text = not any(each in "/\\" or each < " " or "\ud800" <= each <= "\udfff" for each in name)
    return (
        is_text and name not in (".", "..") and 0 < len(name.encode()) <= MAX_SIDE_FILE_NAME_BYTES
    )


def encode_release(
    name: str, target: str, manifests: Mapping[str, bytes], files: Mapping[str, Blob]
) -> bytes:
    """Return the bytes whose hash is the version, in the lowest format that will do."""
    if list(manifests) == [ONLY] and not files:
        return manifests[ONLY]
    members = {member: Blob.of_bytes(data) for member, data in manifests.items()}
    document = _Document(
        name=name, target=target, members=members, files=dict(sorted(files.items()))
    )
    return msgspec.json.encode(document)


def decode_release(data: bytes, read: Callable[[Blob], bytes]) -> Release:
    """Decode a version's bytes. `read` gives each manifest that they name."""
    own, document = Blob.of_bytes(data), _decode_document(data)
    if document is None:
        manifest = decode_manifest(data)
        return Release(own.sha256, manifest.name, manifest.target, {ONLY: Member(manifest, own)})
    members = {}
    for name, blob in document.members.items():
        if Blob.of_bytes(stored := read(blob)) != blob:
            raise BundleError(f"The manifest of '{full_name(document.name, name)}' is damaged.")
        members[name] = Member(decode_manifest(stored), blob)
    return Release(own.sha256, document.name, document.target, members, document.files)


def named_manifests(data: bytes) -> Tuple[Blob, ...]:
    """Return `Release.manifests` from a version's bytes, without reading them."""
    document = _decode_document(data)
    return tuple(dict.fromkeys(document.members.values())) if document else ()


def _decode_document(data: bytes) -> _Document | None:
    header = decode_versioned(data, _Header, RELEASE_FORMAT, "The manifest", BundleError)
    if header.format <= MANIFEST_FORMAT:
        return None
    return decode_versioned(data, _Document, RELEASE_FORMAT, "The release", BundleError)


def find_member(members: Mapping[str, T], name: str) -> T | None:
    """Return the member of that name. `ONLY` finds the member of a release of one."""
    if name == ONLY and len(members) == 1:
        return next(iter(members.values()))
    return members.get(name)


def choose_member(members: Mapping[str, T], release: str, name: str) -> T:
    """Return what `find_member` finds, or raise an error that lists the members."""
    if (found := find_member(members, name)) is not None:
        return found
    if ONLY in members:
        raise NoSuchPartError(
            f"'{release}' is a single model, with no {name!r} in it. Use '{release}'."
        )
    if name == ONLY:
        names = ", ".join(full_name(release, each) for each in members)
        raise NoSuchPartError(f"'{release}' is a release of several models. Name one: {names}.")
    raise NoSuchPartError(f"'{release}' has no model {name!r}. {suggest(str(name), members)}")


def full_name(release: str, member: str) -> str:
    """Return a member's name as people write it: "ocr/rec", or just "yolo" for a single model."""
    return f"{release}/{member}" if member else release


def split_name(name: str) -> Tuple[str, str]:
    """Return the release and the member of a `full_name`."""
    release, _, member = name.partition("/")
    return release, member
