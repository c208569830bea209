"""Renders limits.md from the constants in sdk/limits.py and their docstrings."""

import re
from pathlib import Path

from sdk import limits
from sdk.base.text import format_limit
from tests.reference.markdown import page, table

_INTRODUCTION = """\
edgeship bounds every size, queue and wait. No option changes these limits, which are the
constants of `sdk/limits.py`. Where input is refused, the error names the limit."""

_UNPACKING = """\
## Unpacking and paths

- There is no limit on how far a file may expand, because real weights and masks can be all
  zeros. A file in a bundle or a transfer never unpacks beyond its signed size, nor an `.npz`
  beyond the size that it states. Unpacking takes a few MiB of memory at a time, and a file that
  the disk has no room for is refused before it is unpacked.
- The members of a zip must be stored or deflated. Other methods cannot be unpacked in bounded
  memory, and are refused.
- A bundle's files are named by their hashes, so none can be written outside its folder. External
  weights that lie outside a model's folder are refused.
- The limits on ONNX graphs hold for every `edge` command, and so for everything that it builds.
  `sdk.load` hands a plain `.onnx` file to ONNX Runtime, which refuses recursion and outside
  paths, but does not limit expansion."""

_HEADERS = ("What is limited", "Limit", "What happens past it", "Constant")
_CONSTANT = re.compile(r'^([A-Z_]+) = .*\n(?:"""((?s:.*?))""")?', re.MULTILINE)


def render():
    text = Path(limits.__file__).read_text("utf-8")
    names = [name for name, _ in _CONSTANT.findall(text)]
    assert len(set(names)) == len(names), "Two limits share a name, so one has lost its value."
    _, *sections = re.split(r"^# --- ", text, flags=re.MULTILINE)
    tables = (
        f"## {title}\n\n{table(_HEADERS, (_row(*each) for each in _CONSTANT.findall(body)))}"
        for title, _, body in (section.partition("\n") for section in sections)
    )
    return page("Limits", "sdk/limits.py", _INTRODUCTION, *tables, _UNPACKING)


def _row(name, docstring):
    assert docstring, f"Say what {name} limits, in a docstring below it."
    meaning, _, past = docstring.partition("\n\n")
    return meaning.strip().removesuffix("."), _value(name), past or "It is refused.", f"`{name}`"


def _value(name):
    value, rate = getattr(limits, name), "/s" * name.endswith("_PER_SECOND")
    if "_BYTES" not in name:
        return f"{value:,}{' s' * name.endswith('_SECONDS')}{rate}"
    if (value + 1) % limits.GIB == 0:
        return f"just under {format_limit(value + 1)}"
    return format_limit(value) + rate
