"""Handles inputs that have a default value, which a loaded model holds as weights."""

import shlex
from collections.abc import Collection, Iterable

import onnx_ir as ir

from host_tools.graph.walking import names_of

_DEFAULTS = "edgeship.defaults"
# Before this IR version, every weight had to be listed as an input too.
IR_WITH_PLAIN_WEIGHTS = 4
# A note names at most this many, since some exporters list every weight as an input.
_MAX_NAMED = 4


def freeze_defaults(model: ir.Model, known: Iterable[str] = ()) -> None:
    """Remove the inputs that have defaults, and record their names along with `known`."""
    inputs = list(model.graph.inputs)
    model.graph.inputs.clear()
    model.graph.inputs.extend(value for value in inputs if not value.is_initializer())
    found = names_of(value for value in inputs if value.is_initializer())
    model.meta[_DEFAULTS] = (*known, *(found if model.ir_version >= IR_WITH_PLAIN_WEIGHTS else ()))


def defaults_of(model: ir.Model) -> tuple[str, ...]:
    names: tuple[str, ...] = model.meta.get(_DEFAULTS, ())
    return names


def restore_defaults(model: ir.Model, names: Collection[str]) -> None:
    """List those of `names` that are still weights as inputs again."""
    weights = model.graph.initializers
    model.graph.inputs.extend(weights[name] for name in names if name in weights)


def frozen_notes(model: ir.Model) -> tuple[str, ...]:
    if not (names := defaults_of(model)):
        return ()
    shown = names[:_MAX_NAMED]
    more = f" and {len(names) - len(shown)} more" if len(names) > len(shown) else ""
    options = (f"--input {shlex.quote(name)}" for name in (*names_of(model.graph.inputs), names[0]))
    return (
        f"inputs with a default keep that value, and cannot be given: {', '.join(shown)}{more}. "
        f"To give one in each call, first run: edge extract MODEL {' '.join(options)} -o OUT.onnx",
    )
