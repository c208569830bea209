"""Finds which of a model's outputs feed which of its inputs, and how that state starts."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from itertools import product

from host_tools.base.values import StateOption, parse_state
from host_tools.base.worker import BuildWorker
from host_tools.models.original import Original
from sdk.base.text import suggest
from sdk.errors import InputError
from sdk.interface import Interface, StateTensor, TensorSpec

# What a graph shows: the pairs of final and initial states, and each input's batch axis.
Recurrence = tuple[list[tuple[str, str]], dict[str, int]]

_READ_GRAPH = "host_tools.graph.analysis.recurrent:read_recurrence"
# Names alone must say that a tensor is state: `image_in` and `image_out` pair up too.
_STATE_WORDS = frozenset(
    {"state", "states", "hidden", "cell", "cache", "caches", "context", "memory", "mems", "carry"}
    | {"past", "kv"}
)
_GROWING_WORDS = frozenset({"past", "cache", "caches", "kv"})
_BEFORE = frozenset({"in", "input", "init", "initial", "prev", "previous", "old", "past"})
_AFTER = frozenset({"out", "output", "n", "final", "last", "next", "new", "updated", "present"})
# Short names, such as `h0`, `hn` and `stateN`.
_GLUED = re.compile(r"(h|c|state)(0|n|x|y|i|o|in|out)")
_IMAGE_CHANNELS = (1, 3, 4)


def state_of(
    original: Original, option: StateOption | None, worker: BuildWorker
) -> tuple[tuple[StateTensor, ...], tuple[str, ...]]:
    read_graph = partial(worker.call, _READ_GRAPH, original.path)
    ends = Interface(original.inputs, original.outputs)
    return find_state(ends, option, None if original.is_ready_made else read_graph)


def find_state(
    model: Interface, option: StateOption | None, read_graph: Callable[[], Recurrence] | None = None
) -> tuple[tuple[StateTensor, ...], tuple[str, ...]]:
    """Return the model's state, and a note on the part that the user did not name."""
    if (given := parse_state(option)) is None:
        return (), ()
    inputs, outputs = ({x.name: x for x in side} for side in (model.inputs, model.outputs))
    _check_pairs(given, inputs, outputs)
    possible = [
        (output.name, fed.name)
        for output, fed in product(model.outputs, model.inputs)
        if len(inputs) > 1 and (given or len(outputs) > 1) and not _misfit(output, fed)
    ]
    if not possible:
        return (), ()
    in_layers, batch_axes = read_graph() if read_graph else ([], {})
    by_name = [(a, b) for a, b in possible if _is_named_as_state(a, inputs[b])]
    pairs = dict(given)
    for found in ([pair for pair in in_layers if pair in possible], by_name):
        free = [(a, b) for a, b in found if a not in pairs and b not in pairs.values()]
        pairs.update((a, b) for a, b in free if sum(a == c or b == d for c, d in free) == 1)
    if len(pairs) in (len(inputs), len(outputs)):
        pairs = dict(given)
    plain = [spec for spec in model.inputs if spec.name not in pairs.values()]
    feeding = {fed: output for output, fed in pairs.items()}
    state = tuple(
        _starting(feeding[name], spec, plain, batch_axes)
        for name, spec in inputs.items()
        if name in feeding
    )
    return state, _notes([each for each in state if each.output not in given])


def _notes(found: list[StateTensor]) -> tuple[str, ...]:
    if not found:
        return ()
    shown = ", ".join(f"'{each.output}' feeds '{each.input}'" for each in found[:3])
    more = f", and {len(found) - 3} more" if len(found) > 3 else ""
    return (f"the model has a state: {shown}{more}; if that is wrong, add --state none",)


def _check_pairs(
    pairs: Mapping[str, str], inputs: Mapping[str, TensorSpec], outputs: Mapping[str, TensorSpec]
) -> None:
    for output, fed in pairs.items():
        flag = f"--state {output}={fed}"
        if output not in outputs and output in inputs and fed in outputs:
            raise InputError(f"{flag} has the input first. Give --state {fed}={output}.")
        for name, kind, known in ((output, "output", outputs), (fed, "input", inputs)):
            if name not in known:
                raise InputError(f"{flag}: there is no {kind} {name!r}. {suggest(name, known)}")
        if why := _misfit(outputs[output], inputs[fed]):
            raise InputError(f"{flag}: {why}. Check the names with `edge inspect`.")
        if list(pairs.values()).count(fed) > 1:
            raise InputError(f"--state feeds {fed!r} from two outputs. Give one.")
    if pairs and len(pairs) == len(inputs):
        raise InputError(
            "--state names every input, which leaves a stream none. Name only the state."
        )


def _misfit(output: TensorSpec, fed: TensorSpec) -> str | None:
    if fed.shape is None or fed.dtype == "str":
        return f"the input {fed} cannot start as zeros"
    sizes = output.shape if output.shape is not None else fed.shape
    fits = len(sizes) == len(fed.shape) and all(
        a == b or isinstance(a, str) or isinstance(b, str)
        for a, b in zip(sizes, fed.shape, strict=True)
    )
    return None if fits and output.dtype == fed.dtype else f"{output} does not fit {fed}"


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.removeprefix("serving_default_"))
    return re.findall(r"[a-z]+|\d+", spaced.lower())


def _stem(name: str, marks: frozenset[str]) -> list[str]:
    """Return the words that an input and its output share."""
    if glued := _GLUED.fullmatch("".join(_words(name))):
        return [glued[1]]
    return _words(" ".join(word for word in _words(name) if word not in marks))


def _is_named_as_state(output: str, fed: TensorSpec) -> bool:
    words, shape = _words(fed.name), fed.shape or ()
    # Hugging Face pairs `past_key_values.0.key` with `present.0.key`.
    short = re.sub(r"^(past|present)_key_values", r"\1", fed.name)
    stem = _stem(short, _BEFORE)
    if stem not in (_stem(output, _AFTER), _stem(output.replace("_key_values", "", 1), _AFTER)):
        return False
    is_picture = len(shape) == 4 and any(shape[axis] in _IMAGE_CHANNELS for axis in (1, 3))
    if "encoder" in words and "past" in words:  # A decoder reads these, and never changes them.
        return False
    if "past" in words and "present" in _words(output):
        return True
    # A transformer's `hidden_states` pass from layer to layer, and not from call to call.
    if words[-2:] == ["hidden", "states"] or is_picture:
        return False
    return not _STATE_WORDS.isdisjoint(stem) or not {"h", "c"}.isdisjoint(stem)


def _starting(
    output: str, spec: TensorSpec, plain: list[TensorSpec], batch_axes: Mapping[str, int]
) -> StateTensor:
    """Give each free axis its first size: the batch's, none for a cache that grows, or else 1."""
    sizes = spec.shape or ()
    free = [axis for axis, size in enumerate(sizes) if isinstance(size, str)]
    named = {
        size: (other.name, axis)
        for other in reversed(plain)
        for axis, size in enumerate(other.shape or ())
        if isinstance(size, str) and size != "?"
    }
    follows = {axis: named[label] for axis in free if (label := str(sizes[axis])) in named}
    grows = not _GROWING_WORDS.isdisjoint(_words(spec.name))
    batch = batch_axes.get(spec.name, free[0] if free and (len(free) > 1 or not grows) else None)
    rows = next((other for other in plain if len(other.shape or ()) > 1), None)
    if batch in free and rows and not follows:
        follows[batch] = (rows.name, batch_axes.get(rows.name, 0))
    shape = (
        size if isinstance(size, int) else int(axis in follows or axis == batch or not grows)
        for axis, size in enumerate(sizes)
    )
    return StateTensor(
        output, spec.name, tuple(shape), tuple((axis, *follows[axis]) for axis in follows)
    )
