"""`edge dashboard` as a process, and what its page shows."""

import json
import re

import pytest

from sdk.base.process import python_command
from tests.processes import Process, eventually

PHONE, LAPTOP = (390, 844), (1280, 720)
# The elements whose text is cut off, or reaches beyond the side of the window.
_CUT_OFF = """[...document.querySelectorAll("main *")].filter((each) =>
    each.textContent && (each.getBoundingClientRect().right > innerWidth ||
    (getComputedStyle(each).overflowX != "visible" && each.scrollWidth > each.clientWidth))
).map((each) => each.textContent)"""
_ON_FIRST_SCREEN = """[...document.querySelectorAll(arguments[0])].filter((each) =>
    each.checkVisibility() && each.getBoundingClientRect().bottom + scrollY <= innerHeight
).map((each) => each.textContent).join(" ")"""


class Dashboard(Process):
    def __init__(self, folder, **env):
        command = python_command("host_tools.cli.main", "dashboard", "--json", "--port", "0")
        # Tests that a shell runs in the background ignore Ctrl-C, and so would their children.
        command[2] = f"import signal as s; s.signal(s.SIGINT, s.default_int_handler); {command[2]}"
        super().__init__(
            command, folder / "dashboard.log", {name: str(it) for name, it in env.items()}
        )

    def start(self):
        self.log_path.unlink(missing_ok=True)
        super().start()
        self.url = json.loads(eventually(lambda: re.search(r"\{.*\}", self.log, re.S))[0])["url"]
        self.command[-1] = self.url.rpartition(":")[2].strip("/")  # For a restart.
        return self


def shows(browser, selector, text):
    try:
        eventually(lambda: text in browser.text(selector), 60)
    except AssertionError:
        pytest.fail(f"{selector} never showed {text!r}. The page has: {browser.text()}")


def clears(browser, selector, text):
    eventually(lambda: text not in browser.text(selector), 60)


def first_screen(browser, selector, size):
    """Return the text of the elements that are whole on a screen of `size`, without scrolling."""
    browser.resize(*size)
    assert browser.value_of(_CUT_OFF) == []
    return browser.value_of(_ON_FIRST_SCREEN, selector)


def cell(browser, device, column):
    return browser.text(f'.devices tr[data-key="{device}"] td.{column}')
