"""Takes secrets out of a report. A runtime's error may quote anything that its process can see."""

from __future__ import annotations

import os
import re
from itertools import groupby
from typing import Any, Iterator, TypeVar

import msgspec

from sdk.protocol.broker import Broker

T = TypeVar("T")

_MASK = "[redacted]"
# An error that is cut to length may hold only part of a secret, so any run this long is masked.
_RUN = 8
_SECRET_WORDS = "key|token|secret|passw|credential|signature"
_LOOKS_SECRET = re.compile(
    "|".join(
        [
            r"(?<=://)[^\s/]+(?=@)",  # The login in a URL.
            r"(?<=[\w/]\?)[^\s'\"]*=[^\s'\"]*",  # A URL's query, which may sign it.
            r"-----BEGIN[^-]*KEY-----[^-]*",
            r"(?<=bearer )\S+",
            rf"(?:{_SECRET_WORDS})\w*=\S+",
            r"[0-9a-f]{64}",  # One of edgeship's own keys.
        ]
    ),
    re.IGNORECASE,
)
# These hold only edgeship's own words, which a short password could otherwise garble.
_FIXED_FIELDS = ("runtime", "provider", "variant", "check", "state", "level")


class Redactor:
    """Masks the broker's login, the `known` secrets, those in the environment, and their like."""

    def __init__(self, broker: Broker | None, *known: str | None) -> None:
        login = (broker.password, broker.private_key) if broker else ()
        # Errors are put on one line, so white space counts as it would there.
        secrets = [
            " ".join(each.split()) for each in (*login, *known, *_secret_variables()) if each
        ]
        self._runs = {
            secret[start : start + _RUN]
            for secret in filter(None, secrets)
            for start in range(max(len(secret) - _RUN, 0) + 1)
        }
        self._lengths = {len(run) for run in self._runs}

    def clean(self, record: T) -> T:
        """Return a copy of a struct or dataclass, with the secrets masked in all of its text."""
        return msgspec.convert(self._clean(msgspec.to_builtins(record)), type(record))

    def _clean(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {k: v if k in _FIXED_FIELDS else self._clean(v) for k, v in value.items()}
        if isinstance(value, (list, tuple)):
            return [self._clean(each) for each in value]
        return self._mask(value) if isinstance(value, str) else value

    def _mask(self, text: str) -> str:
        spans = [found.span() for found in _LOOKS_SECRET.finditer(text)]
        for length in self._lengths:
            starts = (at for at in range(len(text)) if text[at : at + length] in self._runs)
            spans += [(start, start + length) for start in starts]
        hidden = {index for span in spans for index in range(*span)}
        parts = groupby(enumerate(text), lambda each: each[0] in hidden)
        return "".join(_MASK if secret else "".join(c for _, c in part) for secret, part in parts)


def _secret_variables() -> Iterator[str]:
    """A short value, or the path of a key's file, is no secret, and would mask ordinary words."""
    for name, value in os.environ.items():
        is_named_so = re.search(_SECRET_WORDS, name, re.IGNORECASE)
        if is_named_so and len(value) >= _RUN and not os.path.lexists(value):
            yield value
