"""Chooses which models of a release a benchmark times."""

from collections.abc import Mapping
from typing import NamedTuple

from sdk.bundle.release import ONLY, choose_member, full_name
from sdk.errors import InputError


class Wanted(NamedTuple):
    # The name under which the runs are shown and kept.
    label: str
    # `ONLY` asks for every member.
    member: str = ONLY
    # An option that was given and that can fit only one model.
    single_option: str | None = None

    def among(self, members: Mapping[str, object]) -> list[str]:
        if self.member != ONLY:
            choose_member(members, self.label, self.member)
            return [self.member]
        if len(members) > 1 and self.single_option:
            raise InputError(
                f"{self.single_option} is for one model, and '{self.label}' has "
                f"{', '.join(members)}. Choose one with --member."
            )
        return list(members)

    def name_of(self, member: str) -> str:
        return full_name(self.label, member)
