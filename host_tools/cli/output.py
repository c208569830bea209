"""Prints for every command: results go to stdout, and progress goes to stderr."""

import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import PurePath
from typing import Annotated, TypeVar

import msgspec
import typer
from rich import box
from rich.console import Console
from rich.table import Table

from sdk.base.progress import Progress
from sdk.base.text import printable

T = TypeVar("T")

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as one JSON document.")]


class PlainConsole(Console):
    """Prints names from models and devices as plain text, never as markup or control codes."""

    def __init__(self, stderr: bool = False) -> None:
        super().__init__(stderr=stderr, markup=False, emoji=False, highlight=False)
        if not self.is_terminal:
            self.width = max(self.width, 120)

    def render_str(self, text: str, **options):  # type: ignore[no-untyped-def]  # noqa: ANN003, ANN201
        return super().render_str(printable(as_utf8(text)), **options)

    def line_of(self, text: str, style: str | None = None) -> None:
        """Print a line that the user may copy, such as a command. It is never wrapped."""
        self.print(text, style=style, soft_wrap=True)

    def say(self, text: str, style: str | None = None) -> None:
        """Print sentences. They wrap between words on a terminal, and stay whole in a log."""
        self.print(text, style=style, soft_wrap=not self.is_terminal)


def show(result: T, as_json: bool, render: Callable[[PlainConsole, T], None]) -> None:
    """Print a command's result, which is a dataclass or a struct, as text or as JSON."""
    try:
        if as_json:
            print_json(result)
        else:
            render(PlainConsole(), result)
    except KeyboardInterrupt as interrupt:
        interrupt.add_note("The command had ended, and only its report is cut short.")
        raise


def show_each(
    results: Iterable[T], as_json: bool, render: Callable[[PlainConsole, T], None]
) -> None:
    """Print results as they come. In JSON, each is one line."""
    for result in results:
        if as_json:
            sys.stdout.buffer.write(msgspec.json.encode(result, enc_hook=_encode_path) + b"\n")
            sys.stdout.buffer.flush()
        else:
            render(PlainConsole(), result)


def remark(text: str) -> None:
    """Print a line that is not part of the result, on stderr."""
    PlainConsole(stderr=True).line_of(text)


def print_json(document: object) -> None:
    encoded = msgspec.json.encode(document, enc_hook=_encode_path)
    sys.stdout.buffer.write(msgspec.json.format(encoded) + b"\n")
    sys.stdout.buffer.flush()


def table(*headers: str) -> Table:
    """Make a table. A header that ends in '>' gives a right-aligned column."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for header in headers:
        justify = "right" if header.endswith(">") else "left"
        result.add_column(header.rstrip(">"), justify=justify, overflow="fold")  # type: ignore[arg-type]
    return result


def some_of(names: Sequence[str], most: int = 3) -> str:
    more = len(names) - most
    return ", ".join(names[:most]) + (f" and {more:,} more" if more > 0 else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def render_notes(console: PlainConsole, notes: Iterable[str]) -> None:
    for note in notes:
        console.say(f"Note: {note}", style="dim")


@contextmanager
def showing_progress() -> Iterator[Progress]:
    """Show progress as a spinner on a terminal, and elsewhere as a line for each new step.

    An empty text hides the spinner until the next step, so that the user can see a prompt.
    """
    console = PlainConsole(stderr=True)
    if console.is_terminal:
        with console.status("") as status:

            def spin(text: str) -> None:
                status.update(console.render_str(_as_step(text)))
                (status.start if text else status.stop)()

            yield spin
        return
    last = ("", "", 0.0)

    def print_step(text: str) -> None:
        nonlocal last
        # A rising byte count is not a new step, and would flood a log.
        step, now = re.sub(r"[\d.]+ [kMG]?B of", "", text), time.monotonic()
        if text and (step != last[0] or (text != last[1] and now > last[2] + 5)):
            console.line_of(_as_step(text))
            last = (step, text, now)

    yield print_step


def as_utf8(text: str) -> str:
    """Escape the bytes in a file's name that are not text, since JSON cannot carry them."""
    return text.encode(errors="backslashreplace").decode()


def _as_step(text: str) -> str:
    """A step reads "Packing the files" when alone, and "cam-1: packing the files" after a name."""
    return text[0].upper() + text[1:] if re.match("[a-z]+ing( |$)", text) else text


def _encode_path(value: object) -> str:
    if isinstance(value, PurePath):
        return as_utf8(str(value))
    raise NotImplementedError(f"{type(value).__name__} has no JSON form")
