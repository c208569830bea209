"""Summarises a build for the commands that report it.

The manifest's other fields are for devices.
"""

from dataclasses import dataclass, field, replace

from sdk.bundle.manifest import Accuracy, Manifest, Variant, Verdict, short
from sdk.bundle.release import ONLY, Member, Release, full_name
from sdk.interface import Interface


@dataclass(frozen=True)
class VariantSummary:
    variant: str
    # Either "shipped", or the reason why not: "inaccurate", "unproven", "unavailable" or "failed".
    verdict: str
    reason: str | None
    size: int | None
    accuracy: Accuracy | None
    notes: tuple[str, ...]
    # For a guarded variant, the variants that answer outside its checked range, best first.
    fallbacks: tuple[str, ...] = ()


@dataclass(frozen=True)
class SideFileSummary:
    name: str
    size: int
    sha256: str


@dataclass(frozen=True)
class Build:
    model: str
    version: str
    target: str
    # These three are empty for a release with `members`, which have their own.
    interface: Interface
    variants: tuple[VariantSummary, ...]
    notes: tuple[str, ...]
    # The models of an edge.toml, with names such as "ocr/rec".
    members: tuple["Build", ...] = field(default=(), kw_only=True)
    files: tuple[SideFileSummary, ...] = field(default=(), kw_only=True)

    def each_member(self) -> tuple["Build", ...]:
        return self.members or (self,)


def summarise(release: Release, name: str) -> Build:
    members = {
        member: _summarise_member(each, full_name(name, member))
        for member, each in release.members.items()
    }
    whole = members.pop(ONLY, None) or Build(name, "", release.target, Interface((), ()), (), ())
    files = (SideFileSummary(file, it.size, it.sha256) for file, it in release.files.items())
    return replace(
        whole, version=short(release.version), members=tuple(members.values()), files=tuple(files)
    )


def _summarise_member(member: Member, name: str) -> Build:
    manifest = member.manifest
    shipped = (_shipped(each, manifest) for each in manifest.variants)
    left_out = (
        VariantSummary(each.name, each.verdict, each.reason, each.size, each.accuracy, ())
        for each in manifest.left_out
    )
    variants = (*shipped, *left_out)
    return Build(
        name, short(member.version), manifest.target, manifest.interface, variants, manifest.notes
    )


def _shipped(variant: Variant, manifest: Manifest) -> VariantSummary:
    fallbacks = tuple(each.name for each in manifest.fallbacks_of(variant))
    notes = _notes(variant)
    return VariantSummary(
        variant.name, Verdict.SHIPPED, None, variant.size, variant.accuracy, notes, fallbacks
    )


def _notes(variant: Variant) -> tuple[str, ...]:
    if variant.mapped_operators is None:
        return variant.notes
    mapped, total = variant.mapped_operators
    return (*variant.notes, f"{mapped} of {total} operators run on the Edge TPU")
