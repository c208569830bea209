"""Reads the manual's Markdown: its code, commands, links and headings."""

import re
import shlex

from tests.tools import ROOT

PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]

_FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
_INDENTED = re.compile(r"(?<=\n\n)(?: {4}.*\n)+")
_SPAN = re.compile(r"`([^`]+)`")
# After a line's start, a pipe, `&&`, sudo, a variable, a path or a workflow's `run:`.
_COMMAND = re.compile(r"(?:^\s*|[|&] |sudo |=\S+ |/|run: )(edge(?:-agent)? [^#|&<>]*)")


def blocks(text, language=None):
    return [code for said, code in _FENCED.findall(text) if language in (None, said)]


def prose(text):
    return _INDENTED.sub("", _FENCED.sub("", text))


def spans(text):
    return [" ".join(span.split()) for span in _SPAN.findall(prose(text))]


def whole_commands(text):
    """The words of each `edge` and `edge-agent` command in a block of code."""
    fenced = (code for said, code in _FENCED.findall(text) if said not in ("python", "text"))
    code = "".join([*fenced, *_INDENTED.findall(_FENCED.sub("", text))]).replace("\\\n", " ")
    return [shlex.split(found) for line in code.splitlines() for found in _COMMAND.findall(line)]


def links(text):
    return re.findall(r"\]\((?!\w+:)([^)\s]+)\)", _SPAN.sub("", prose(text)))


def anchors(text):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
