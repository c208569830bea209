"""Renders python.md from the public names of `sdk` and `host_tools`, and their docstrings."""

import inspect
import re
import sys
import textwrap
import typing

import host_tools
import sdk
from sdk import errors
from tests.commands import flags, host_commands
from tests.reference import source
from tests.reference.markdown import bullet, code_list, page, paragraph, table
from tests.surface import records_in

_INTRODUCTION = """\
An app on a device imports [`sdk`](#sdk) to call a model. A script on your computer imports
[`host_tools`](#host_tools) to do what the `edge` command does. Both raise
[the same errors](#errors)."""

_HOST_TOOLS = """\
Each `edge` command is one function here. A function returns [a result](#results) whose fields
are those that `--json` prints, and it prints nothing itself. Unless its type is `PathLike`, a
model may be a path, bytes, an open file or a model in memory, such as an `onnx.ModelProto`. The
functions that read PyTorch files also take a `torch.nn.Module`.

Most keywords are [the command's options](commands.md) with underscores, so `--max-drop 0.5` is
`max_drop=0.5`. These have another name, or take a value that a command line cannot hold:"""

# Keyword: its option, if it has one, and what it takes.
_KEYWORDS = {
    "devices": ("--device", "A list of names."),
    "tags": ("--tag", 'A dict, such as `{"site": "north"}`.'),
    "confirm": (
        "--yes",
        "`True`, or a function that is given the question and returns whether to go ahead. You "
        "need it to act on several devices that `devices` does not name.",
    ),
    "progress": ("", "A function that is called with a line of text at each step."),
    "max_latency_ms": ("--max-latency", "A number of milliseconds."),
    "samples": (
        "--samples",
        "A path, or a dict of arrays by input name with a row for each sample.",
    ),
    "shapes": ("--shape", 'A dict by input name, such as `{"image": (1, 3, 224, 224)}`.'),
    "metric": ("--metric", 'The function itself, or `"module:function"`.'),
    "variants": ("--variant", "A list of names."),
    "variant_files": ("--variant-file", "A dict of paths by variant."),
    "meta": ("--meta", "A dict of strings."),
    "class_names": ("--class-names", "A path, or a list of the names."),
    "cache": ("--no-cache", "`False` to leave the cache unused."),
    "check": ("--no-check", "`False` to skip the check."),
    "batches": ("--batch", "A list of batch sizes."),
    "packages": ("--package", "A list of paths."),
    "credentials": ("--username", "A [`Credentials`](#credentials), with the whole broker login."),
    "example_inputs": ("", "The arguments of a PyTorch module's `forward`, for its export."),
    "dynamic_axes": ("", 'The axes that may vary after that export, such as `{"x": {0: "N"}}`.'),
}

_RESULTS = """\
Read a result's fields as attributes. These classes are named here only to group the fields, so
do not import them. Sizes are in bytes. [States and verdicts](states.md) explains the values of
`state`, `verdict` and `health`."""


def render():
    functions = _functions_in_the_order_of_the_commands()
    keywords = (
        (f"`{name}`", flag and f"`{flag}`", text) for name, (flag, text) in _KEYWORDS.items()
    )
    hints = [hint for function in functions for hint in function.__annotations__.items()]
    results = _reachable(hint for name, hint in hints if name == "return")
    return page(
        "Python API",
        "the docstrings",
        _INTRODUCTION,
        "## sdk",
        *_sdk(),
        "## host_tools",
        _HOST_TOOLS,
        table(("Keyword", "Option", "What it takes"), keywords),
        *(part for each in functions.items() for part in _host_function(*each)),
        "## Shared keywords",
        "A function whose signature ends in one of these groups takes its keywords too.",
        *_keyword_groups(functions),
        "## Settings",
        *_settings((hint for name, hint in hints if name != "return"), results),
        "## Results",
        _RESULTS,
        *(part for each in results if not _is_in_sdk(each) for part in _record(each)),
        "## Errors",
        table(("Error", "Is a", "Meaning"), _errors()),
    )


def _sdk():
    public = [getattr(sdk, name) for name in sdk.__all__]
    for function in filter(inspect.isfunction, public):
        yield f"### sdk.{function.__name__}"
        yield from _function(function)
    for each in filter(inspect.isclass, public):
        if not issubclass(each, Exception):
            yield from _record(each, f"sdk.{each.__name__}")


def _functions_in_the_order_of_the_commands():
    """Each public function, with the command that calls it."""
    functions = {
        getattr(host_tools, name): command
        for command in host_commands()
        for name in sorted(re.findall(r"host_tools\.(\w+)\(", inspect.getsource(command.function)))
    }
    public = {name for name in host_tools.__all__ if inspect.isfunction(getattr(host_tools, name))}
    uncalled = public - {each.__name__ for each in functions}
    assert not uncalled, f"No command calls {uncalled} as host_tools.NAME(...)."
    return functions


def _host_function(function, command):
    options = {flag for typed, _ in command.options for flag in flags(typed)}
    for name in _keywords(function):
        flag = _KEYWORDS.get(name, [f"--{name.replace('_', '-')}"])[0]
        is_explained = not flag or flag in options or f"`{name}`" in source.docstring(function)
        assert is_explained, f"Explain `{name}` in the docstring of {function.__name__}."
    yield f"### host_tools.{function.__name__}"
    yield from _function(function)
    results = " or ".join(map(_link, records_in(function.__annotations__["return"])))
    anchor = command.name.replace(" ", "-")
    yield f"The command is [`{command.name}`](commands.md#{anchor}), and the result is {results}."


def _keywords(function):
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.VAR_KEYWORD:
            yield from typing.get_args(each.annotation)[0].__annotations__
        elif each.kind is each.KEYWORD_ONLY:
            yield each.name


def _function(function):
    assert source.docstring(function), f"{function.__qualname__} needs a docstring."
    yield f"```text\n{_signature(function)}\n```"
    yield from _docstring(function)


def _docstring(thing):
    return _paragraphs(source.docstring(thing))


def _paragraphs(whole):
    """An indented paragraph is an example."""
    for text in whole.split("\n\n"):
        yield f"```python\n{textwrap.dedent(text)}\n```" if text[:1] == " " else paragraph(text)


def _signature(function, width=110):
    lines = [f"{function.__name__}("]
    for parameter in source.parameters(function):
        if len(lines[-1] + parameter) > width:
            lines.append("    ")
        lines[-1] += f"{parameter}, "
    text = "\n".join(line.rstrip() for line in lines).removesuffix(",")
    return f"{text}) -> {source.returned(function)}"


def _keyword_groups(functions):
    hints = (hint for function in functions for hint in function.__annotations__.values())
    groups = {typing.get_args(x)[0] for x in hints if typing.get_origin(x) is typing.Unpack}
    listed, lines = {}, []
    for group in sorted(groups, key=lambda each: (len(each.__annotations__), each.__name__)):
        names = list(group.__annotations__)
        inner = next((each for each in reversed(listed) if listed[each] <= set(names)), None)
        own = code_list(name for name in names if name not in listed.get(inner, ()))
        text = f"`{group.__name__}` has {f'those of `{inner}`, and ' if inner else ''}{own}."
        lines.append(bullet(text))
        listed[group.__name__] = set(names)
    yield "\n".join(lines)


def _settings(hints, results):
    """The records that a caller builds and passes in."""
    for each in dict.fromkeys(record for hint in hints for record in records_in(hint)):
        if each not in results:
            assert each.__name__ in host_tools.__all__, f"Export {each.__name__}."
            yield f"### {each.__name__}"
            yield paragraph(f"{source.docstring(each)} Import it from `host_tools`.")
            yield "\n".join(map(bullet, _fields(each)))


def _reachable(hints):
    """The records that these types are made of, with their bases, in the order of their names."""
    found, waiting = set(), list(hints)
    while waiting:
        for record in set(records_in(waiting.pop())) - found:
            found.add(record)
            waiting += [*typing.get_type_hints(record).values(), *_bases(record)]
    assert len({each.__name__ for each in found}) == len(found), "Two results share a name."
    return sorted(found, key=lambda each: each.__name__)


def _bases(record):
    return [base for base in record.__bases__ if base.__module__.startswith(("sdk", "host_tools"))]


def _record(record, title=None):
    yield f"### {title or record.__name__}"
    yield from _docstring(record)
    for base in _bases(record):
        yield f"It has the fields of {_link(base)}, and these:"
    bullets = (*_fields(record), *_members(record))
    yield "\n".join(map(_bullet_with_examples, bullets))


def _bullet_with_examples(text):
    if "\n\n " not in text:
        return bullet(text)
    first, rest = text.split("\n\n", 1)
    return "\n\n".join([bullet(first), *(textwrap.indent(x, "  ") for x in _paragraphs(rest))])


def _fields(record):
    """A field with a comment has a line of its own, and a run of the others shares one."""
    hints, plain = typing.get_type_hints(record), []
    for name, kind, comment in source.own_fields(record):
        inner, field = records_in(hints[name]), f"`{name}: {kind}`"
        field = f"[{field}]({_anchor(inner[0])})" if inner else field
        if not comment:
            plain.append(field)
            continue
        if plain:
            yield ", ".join(plain)
        plain = []
        yield f"{field}. {re.sub(r'An? `([A-Z][A-Za-z]+)`', _values, comment)}"
    if plain:
        yield ", ".join(plain)


def _values(mention):
    """Spell out a class of string constants, such as the states, which users never import."""
    ours = (each for name, each in sys.modules.items() if name.startswith(("sdk.", "host_tools.")))
    constants = next(vars(each)[mention[1]] for each in ours if mention[1] in vars(each))
    values = (value for name, value in vars(constants).items() if name.isupper())
    return f"One of {code_list(value for value in values if isinstance(value, str))}"


def _members(record):
    """Those of `sdk` are all public. Of a result's, only those with a docstring are."""
    for name, member in vars(record).items():
        function = member.fget if isinstance(member, property) else member
        if name.startswith("_") or not inspect.isfunction(function):
            continue
        text = source.docstring(function)
        assert text or not _is_in_sdk(record), f"{function.__qualname__} needs a docstring."
        if text and function is member:
            yield f"`{_signature(function, width=1000)}`. {text}"
        elif text:
            yield f"`{name}: {source.returned(function)}`. {text}"


def _errors():
    for name, error in vars(errors).items():
        if inspect.isclass(error) and issubclass(error, errors.EdgeError):
            place = "sdk" if name in sdk.__all__ else "sdk.errors"
            bases = code_list(base.__name__ for base in error.__bases__)
            yield f"`{place}.{name}`", bases, source.docstring(error)


def _is_in_sdk(record):
    return record.__name__ in sdk.__all__ and getattr(sdk, record.__name__) is record


def _anchor(record):
    return f"#{'sdk' * _is_in_sdk(record)}{record.__name__.lower()}"


def _link(record):
    return f"[`{record.__name__}`]({_anchor(record)})"
