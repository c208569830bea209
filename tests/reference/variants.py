"""Renders variants.md from the tables of targets, variants, backends and model formats."""

from host_tools.builder.variants import RECIPES
from sdk.hardware.targets import TARGETS
from sdk.runtimes.backends import BACKENDS
from sdk.runtimes.model_formats import FORMATS
from tests.reference.markdown import code_list, page, table

_INTRODUCTION = """\
A [build](../explanation/build.md) makes the **variants** of a model that can help on one kind of
device, its **target**. Each device then [races](../explanation/race.md) those variants on the
**backends** that it has."""

_TARGETS = """\
Choose a target with `--target`. To build other variants than its usual ones, name each with
`--variant`. A model with a newer opset than the target's runtimes can load is lowered to it.
A Jetson races its OpenVINO and ncnn variants [only if its
GPU cannot serve](../explanation/race.md#a-jetsons-cpu)."""

_VARIANTS = """\
A lossy variant may give slightly different answers from the original model, so it has
[a guard](../explanation/guard.md). Without `--samples`, a build leaves out the int8 variants
and those for [fp16 on Arm](runtimes.md#fp16-on-arm), because only real inputs can show that
they are accurate."""

_BACKENDS = """\
A backend is a runtime with one of its providers. It takes part in the race if it is installed on
the device. See [how runtimes are used](runtimes.md) and [what was tested](tested-hardware.md)."""

_FORMATS = """\
`sdk.load` can also run a file that is not deployed, on the backend shown here. Of PyTorch's
files, it runs only TorchScript.
[Model files](model-files.md) says what each command can do with each format."""


def render():
    return page(
        "Targets, variants and backends",
        "the tables in the source",
        _INTRODUCTION,
        "## Targets",
        _TARGETS,
        table(("Target", "Usual variants", "Accelerator", "Newest opset"), _targets()),
        "## Variants",
        _VARIANTS,
        table(("Variant", "What it is", "Lossy"), _variants()),
        "## Backends",
        _BACKENDS,
        table(("Runtime", "Provider", "Variants that it runs"), _backends()),
        "## Model formats",
        _FORMATS,
        table(("File", "Suffixes", "Backend"), _formats()),
    )


def _targets():
    for each in TARGETS.values():
        name = f"`{each.name}`{', this computer' * each.is_host}"
        accelerator = each.accelerator.name if each.accelerator else "None"
        opset = str(each.max_opset or "That of the installed runtime")
        yield name, code_list(each.variants), accelerator, opset


def _variants():
    for each in RECIPES.values():
        assert each.summary, f"Give the variant {each.name} a summary."
        yield f"`{each.name}`", each.summary, "Yes" if each.is_lossy else "No"


def _backends():
    for each in BACKENDS:
        variants = code_list(each.variants) or "None. It runs only files that are not deployed."
        yield f"`{each.runtime}`", f"`{each.provider}`", variants


def _formats():
    for each in sorted(FORMATS, key=lambda each: each.name):
        backend = "`{}` on `{}`".format(*each.backend) if each.backend else "That of its variant"
        yield each.noun[0].upper() + each.noun[1:], code_list(each.suffixes), backend
