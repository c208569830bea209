"""Turns the deployed names in a comparison into the variants of temporary bundles."""

from collections.abc import Iterable
from contextlib import ExitStack

from host_tools.models.identify import Model
from host_tools.retention.names import deployed_bundle, deployed_name
from sdk.base.progress import Progress


def as_files(
    models: Iterable[Model], stack: ExitStack, progress: Progress
) -> tuple[list[Model], list[str]]:
    """Return the models, and a note on what each name was taken to mean."""
    files, notes = list[Model](), []
    for model in models:
        if (name := deployed_name(model)) is None:
            files.append(model)
            continue
        bundle = stack.enter_context(deployed_bundle(name, progress))
        manifest = bundle.release.member(name.member).manifest
        # Devices differ in their winners, so the default is the variant nearest to the original.
        exact = (each for each in manifest.variants if each.precision == "fp32")
        variant = name.variant or next(exact, manifest.variants[0]).name
        files.append(f"{bundle.path}:{name.member}/{variant}")
        others = [each.name for each in manifest.variants if each.name != variant]
        hint = f"; for another variant, write {name.text}:{others[-1]}" if others else ""
        notes.append(f"{name.text} is {variant} of {bundle.label}{'' if name.variant else hint}")
    return files, notes
