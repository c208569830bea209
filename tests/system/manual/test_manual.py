"""The manual's commands parse, its how-to pages run as typed, and its links lead somewhere."""

import ast
import re
import subprocess
from pathlib import Path

import pytest
import typer

from tests import pages
from tests.commands import all_commands, flags, parse
from tests.processes import is_listening
from tests.reader import Reader
from tests.tools import ROOT, program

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
# The how-to pages that take under about 3 s. The others run with --full.
QUICK = ("choose-a-broker", "enrol-devices", "set-up-a-board")
HOW_TO = [
    pytest.param(page, id=page.stem, marks=() if page.stem in QUICK else pytest.mark.full)
    for page in pages.PAGES
    if page.parent.name == "how-to"
    and any(block.runs for block in pages.blocks(page.read_text("utf-8")))
]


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


@pytest.mark.parametrize("page", HOW_TO)
def test_each_how_to_page_runs_as_typed(page, tmp_path):
    text = page.read_text("utf-8")
    with Reader(tmp_path) as reader:
        if "[the practice fleet](try-a-fleet.md)" in " ".join(text.split()):
            reader.follow(page.with_name("try-a-fleet.md").read_text("utf-8"))
        reader.follow(text)


def test_a_reader_keeps_variables_starts_servers_and_stops_at_a_failure(tmp_path):
    page = """
        ```sh
        mkdir served && cd served && WORD=hello && echo $WORD > index.html
        ```
        ```sh server
        python -m http.server --bind 127.0.0.1 --directory . "$(echo 127.0.0.1:8000 | cut -d: -f2)"
        ```
        ```sh board
        false
        ```
        ```python
        import http.client, os
        connection = http.client.HTTPConnection("127.0.0.1:8000")
        ```
        ```python
        connection.request("GET", "/")
        print(os.environ["WORD"], connection.getresponse().read())
        ```
    """
    with Reader(tmp_path) as reader:
        assert reader.follow(page)[-1].stdout == "hello b'hello\\n'\n"
        for language, code in (("sh", "false\ntrue"), ("python", "1 / 0")):
            with pytest.raises(AssertionError, match="This block failed"):
                reader.run(pages.Block(language, "", code))
        assert is_listening(reader.ports["8000"])
    assert not is_listening(reader.ports["8000"])


@each_page
def test_each_block_of_code_is_well_formed(page):
    blocks = pages.blocks(page.read_text("utf-8"))
    assert [block.mark for block in blocks if block.mark not in pages.MARKS] == []
    for block in blocks:
        if block.language == "python":
            ast.parse(block.code)
        elif block.language == "sh":
            subprocess.run([program("bash"), "-n"], input=block.code, text=True, check=True)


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
