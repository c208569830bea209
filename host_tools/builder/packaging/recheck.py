"""Checks an int8 variant again, on each other runtime that would run it with its own kernels."""

import dataclasses

import msgspec

from host_tools.builder.steps import BuildSteps
from host_tools.builder.variants import VariantRecipe
from host_tools.converters.base import Converted
from sdk.bundle.manifest import Recheck, Variant, Verdict
from sdk.errors import EdgeError
from sdk.runtimes.backends import backends_for, is_offered


def with_rechecks(
    variant: Variant, recipe: VariantRecipe, file: Converted, steps: BuildSteps
) -> Variant:
    """Add the rechecks. A runtime that this computer lacks gets no verdict, and cannot race."""
    backends = backends_for(variant.name)
    runtimes = dict.fromkeys(each.int8_kernels for each in backends if variant.precision == "int8")
    rechecks = tuple(
        _recheck(dataclasses.replace(recipe, runtime=runtime), file, steps)
        for runtime in runtimes
        if runtime and is_offered(runtime)
    )
    return msgspec.structs.replace(variant, rechecks=rechecks)


def _recheck(recipe: VariantRecipe, file: Converted, steps: BuildSteps) -> Recheck:
    try:
        accuracy = steps.check(file, recipe, f"Checking {recipe.name} on {recipe.runtime}")
    except EdgeError as error:
        return Recheck(recipe.runtime, Verdict.UNAVAILABLE, steps.reason(error))
    return Recheck(recipe.runtime, accuracy.verdict, accuracy.reason)
