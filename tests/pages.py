"""Reads the manual's Markdown: its code, commands, links and headings.

The tests run every `sh` and `python` block of the tutorial and the how-to pages, unless a word
after the language says otherwise:

| Word | The block | The tests |
|---|---|---|
| `server` | keeps running, in a terminal of its own | start it, and stop it when the page ends |
| `board` | needs a board or another machine | only parse it |
| `yours` | needs the reader's own files or services | only parse it |
"""

import re
import shlex
import textwrap
import typing

from tests.tools import ROOT

PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/**/*.md"))]
MARKS = ("", "server", "board", "yours")

_FENCED = re.compile(r"^ *```(\w*) ?(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
_INDENTED = re.compile(r"(?<=\n\n)(?: {4}.*\n)+")
_SPAN = re.compile(r"`([^`]+)`")
# After a line's start, a pipe, `&&`, sudo, a variable, a path or a workflow's `run:`.
_COMMAND = re.compile(r"(?:^\s*|[|&] |sudo |=\S+ |/|run: )(edge(?:-agent)? [^#|&<>]*)")


class Block(typing.NamedTuple):
    language: str
    mark: str
    code: str

    @property
    def runs(self):
        return self.language in ("sh", "python") and self.mark in ("", "server")


def blocks(text, language=None):
    found = (Block(said, mark, textwrap.dedent(code)) for said, mark, code in _FENCED.findall(text))
    return [block for block in found if language in (None, block.language)]


def prose(text):
    return _INDENTED.sub("", _FENCED.sub("", text))


def spans(text):
    return [" ".join(span.split()) for span in _SPAN.findall(prose(text))]


def whole_commands(text):
    """The words of each `edge` and `edge-agent` command in a block of code."""
    fenced = (block.code for block in blocks(text) if block.language not in ("python", "text"))
    code = "".join([*fenced, *_INDENTED.findall(_FENCED.sub("", text))]).replace("\\\n", " ")
    return [shlex.split(found) for line in code.splitlines() for found in _COMMAND.findall(line)]


def links(text):
    return re.findall(r"\]\((?!\w+:)([^)\s]+)\)", _SPAN.sub("", prose(text)))


def anchors(text):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
