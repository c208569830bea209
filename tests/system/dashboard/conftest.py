import pytest

from tests.browser import chromium


@pytest.fixture(scope="module")
def shared_browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("browser")) as started:
        yield started


@pytest.fixture
def browser(shared_browser):
    shared_browser.open("about:blank")
    shared_browser.errors()
    return shared_browser
