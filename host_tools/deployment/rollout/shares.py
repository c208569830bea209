"""A number of devices, given as a count or as a percentage."""

import math
import re
from fractions import Fraction
from typing import NamedTuple

from sdk.errors import InputError


class Share(NamedTuple):
    amount: Fraction
    is_percentage: bool

    @classmethod
    def parse(cls, given: int | str, option: str) -> "Share":
        text = str(given).strip()
        if re.fullmatch(r"[0-9]{1,9}|[0-9]{1,3}(\.[0-9]{1,6})?%", text):
            share = cls(Fraction(text.rstrip("%")), text.endswith("%"))
            if not (share.is_percentage and share.amount > 100):
                return share
        raise InputError(
            f"{option} is {text[:40]!r}. Give a number of devices, or a percentage such as 10%."
        )

    def of(self, total: int) -> int:
        """Return the number of devices out of `total`. A percentage is rounded up."""
        return math.ceil(self.amount * total / 100 if self.is_percentage else self.amount)
