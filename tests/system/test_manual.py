"""The manual's commands are those of the real parsers, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
import typer

from tests import pages
from tests.commands import all_commands, flags, parse
from tests.tools import ROOT

FLAGS = {
    command.name: {"--help", *(flag for typed, _ in command.options for flag in flags(typed))}
    for command in all_commands()
}
# Those of the scripts and the tests.
OTHER_FLAGS = {
    flag
    for path in (*filter(Path.is_file, ROOT.glob("scripts/*")), *ROOT.glob("tests/**/conftest.py"))
    for flag in flags(path.read_text("utf-8"))
}
each_page = pytest.mark.parametrize(
    "page", pages.PAGES, ids=lambda page: page.relative_to(ROOT).as_posix()
)


def wrong_in(mention):
    """The words and flags that `edge` or `edge-agent` lacks, in a command or a part of one."""
    words = re.match(r"edge(-agent)?( [a-z]+(?= |$)){,2}", mention)[0].split()
    names = [" ".join(words[:length]) for length in (3, 2)]
    if name := next((name for name in names if name in FLAGS), None):
        return sorted(set(flags(mention)) - FLAGS[name])
    is_a_group = any(name.startswith(" ".join(words) + " ") for name in FLAGS)
    return [] if is_a_group else words


def mentions(spans):
    found = (re.search(r"(?:^|sudo |=\S+ )(edge(-agent)? [^&;]*)", span) for span in spans)
    return [each[1] for each in found if each]


@each_page
def test_each_command_in_a_block_of_code_parses(page):
    for words in pages.whole_commands(page.read_text("utf-8")):
        parse(words)


@each_page
def test_each_command_in_a_sentence_exists_with_its_flags(page):
    named = mentions(pages.spans(page.read_text("utf-8")))
    assert {each: wrong for each in named if (wrong := wrong_in(each))} == {}


@each_page
def test_each_flag_that_stands_alone_is_of_some_command(page):
    spans = (span for span in pages.spans(page.read_text("utf-8")) if span.startswith("--"))
    named = {flag for span in spans for flag in flags(span)}
    assert named - OTHER_FLAGS.union(*FLAGS.values()) == set()


def test_each_command_that_a_message_names_exists_with_its_flags():
    sources = (
        path for name in ("sdk", "agent", "host_tools") for path in (ROOT / name).rglob("*.py")
    )
    spans = [
        span for path in sources for span in re.findall("`(edge.*?)`", path.read_text("utf-8"))
    ]
    named = mentions(spans)
    assert len(named) > 50
    assert {each: wrong for each in named if (wrong := wrong_in(each))} == {}


@each_page
def test_each_link_and_anchor_resolves(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (
            not anchor or anchor in pages.anchors(target.read_text("utf-8"))
        )

    assert [link for link in pages.links(page.read_text("utf-8")) if not resolves(link)] == []


def test_the_readme_leads_to_every_page():
    linked = {ROOT / link for link in pages.links(pages.PAGES[0].read_text("utf-8"))}
    assert [page.name for page in pages.PAGES[1:] if page not in linked] == []


def test_these_checks_find_what_is_wrong():
    text = "# A `b`?\n\n    edge logs\n\n```sh\nA=1 edge-agent status -x # no\n```\n[a](b.md#c)\n"
    assert pages.whole_commands(text) == [["edge-agent", "status", "-x"], ["edge", "logs"]]
    assert (pages.links(text), pages.anchors(text)) == (["b.md#c"], {"a-b"})
    for words in pages.whole_commands(text):
        with pytest.raises((typer.TyperException, SystemExit)):
            parse(words)
    assert wrong_in("edge device add NAME --sh HOST") == ["--sh"]
    assert wrong_in("edge device enrol") == ["edge", "device", "enrol"]
