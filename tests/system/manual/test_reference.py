"""The generated reference pages are those of the code."""

import pytest

from tests.reference import PAGES


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_generated_page_is_that_of_the_code(page):
    assert page.read_text("utf-8") == PAGES[page](), "Run `python -m tests.reference`."
