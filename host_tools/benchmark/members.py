"""Chooses which version, and which models of a release, a benchmark times."""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from host_tools.base.paths import PathLike
from host_tools.retention.names import deployed_bundle, deployed_name
from sdk.base.progress import Progress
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


@contextmanager
def kept_version(model: PathLike, progress: Progress) -> Iterator[tuple[PathLike, str | None]]:
    """Yield the bundle and the deployed name of a version, or else `model` and None.

    A bare name is no version: it means whatever each device runs.
    """
    name, bundle = deployed_name(model), None
    with ExitStack() as stack:
        if name and name.variant:
            raise InputError(f"A benchmark times every variant. Leave out :{name.variant}.")
        if name and "@" in name.version:
            bundle = stack.enter_context(deployed_bundle(name, progress))
        elif name and re.fullmatch("[0-9a-f]{4,}", name.version):
            with suppress(InputError):  # Then it is a model's name, such as "face".
                bundle = stack.enter_context(deployed_bundle(name, progress))
        if name is None or bundle is None or bundle.model == name.version:
            yield model, None
        else:
            yield bundle.path, full_name(bundle.model, name.member)
