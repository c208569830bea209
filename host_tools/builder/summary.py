"""Summarises a build for the commands that report it.

The manifest's other fields are for devices.
"""

from dataclasses import dataclass

from sdk.bundle.manifest import Accuracy, Manifest, Variant, Verdict, short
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
class Build:
    model: str
    version: str
    target: str
    interface: Interface
    variants: tuple[VariantSummary, ...]
    notes: tuple[str, ...]


def summarise(manifest: Manifest, version: str, name: str) -> Build:
    shipped = (_shipped(each, manifest) for each in manifest.variants)
    left_out = (
        VariantSummary(each.name, each.verdict, each.reason, each.size, each.accuracy, ())
        for each in manifest.left_out
    )
    variants = (*shipped, *left_out)
    return Build(
        name, short(version), manifest.target, manifest.interface, variants, manifest.notes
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
