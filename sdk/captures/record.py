"""What a capture says of itself, and what a device says of its captures. It loads no numpy."""

from __future__ import annotations

import re
from typing import Final, NamedTuple, Optional, Tuple

from msgspec import Struct

from sdk.base.formats import check_digest, is_name
from sdk.bundle.release import split_name
from sdk.limits import MAX_KEEP_REASON_CHARACTERS

CAPTURE_FORMAT = 1
# Why an input is held. The more valuable kinds come first.
KEPT: Final = "kept"
DISAGREED: Final = "disagreed"
UNCERTAIN: Final = "uncertain"
KINDS = (KEPT, DISAGREED, UNCERTAIN)
ID_DIGITS = 32

_FILE_NAME = re.compile(
    rf"([0-9]{{12}})\+({'|'.join(KINDS)})\+([\w.-]{{1,64}}(?:\+[\w.-]{{1,64}})?)"
    rf"\+([0-9]{{1,10}})\+([0-9a-f]{{{ID_DIGITS}}})\.capture",
    re.ASCII,
)
_YEAR_9999 = 253_370_764_800


class Suggestion(Struct, frozen=True, omit_defaults=True):
    """A class or an object that the model found. It is the model's answer, and no true label."""

    class_id: int
    name: str
    score: float
    # x1, y1, x2, y2, in the pixels of the capture's picture.
    box: Optional[Tuple[float, float, float, float]] = None


class About(Struct, frozen=True, kw_only=True):
    format: int = CAPTURE_FORMAT
    # Such as "fashion" or "ocr/rec".
    model: str
    version: str
    variant: Optional[str] = None
    kind: str
    reason: str
    # Seconds since 1970, by the device's clock.
    time: float
    # None if the outputs have no known layout, or the model gave no answer.
    suggestions: Optional[Tuple[Suggestion, ...]] = None
    # False if the app never said whether its picture is RGB or BGR.
    has_channel_order: bool = True
    # A capture's id is its hash, and travels in the clear. With this, no guess can be tried on it.
    salt: str = ""

    def __post_init__(self) -> None:
        check_digest(self.version)
        release, member = split_name(self.model)
        if not is_name(release) or (member and not is_name(member)) or self.kind not in KINDS:
            raise ValueError("its model or its kind is not valid")
        if len(self.reason) > MAX_KEEP_REASON_CHARACTERS or not 0 <= self.time < _YEAR_9999:
            raise ValueError("its reason or its time is out of range")


class Held(NamedTuple):
    """A capture in the device's folder. Its file's name says all this, so listing reads no file."""

    # Counts up, because a device's clock may not.
    number: int
    kind: str
    model: str
    size: int
    # The start of the file's SHA-256.
    id: str

    @property
    def file_name(self) -> str:
        model = self.model.replace("/", "+")
        return f"{self.number:012}+{self.kind}+{model}+{self.size}+{self.id}.capture"

    @classmethod
    def parse(cls, file_name: str) -> Held | None:
        if (found := _FILE_NAME.fullmatch(file_name)) is None:
            return None
        number, kind, model, size, id = found.groups()
        return cls(int(number), kind, model.replace("+", "/"), int(size), id)

    def is_of(self, name: str) -> bool:
        """Whether `name` is its model's, or that of its model's release."""
        return name in (self.model, split_name(self.model)[0])


class Waiting(Struct, frozen=True, omit_defaults=True):
    """How many inputs of one model wait on a device for `edge collect`."""

    # The model, or a member of a release such as "ocr/rec".
    model: str
    kept: int = 0
    disagreed: int = 0
    uncertain: int = 0
    # Their bytes together.
    size: int = 0

    @property
    def count(self) -> int:
        return self.kept + self.disagreed + self.uncertain

    @property
    def words(self) -> str:
        return ", ".join(f"{getattr(self, it):,} {it}" for it in KINDS if getattr(self, it))
