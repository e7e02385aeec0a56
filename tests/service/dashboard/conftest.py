import pytest
from playwright.sync_api import expect

from tests.service.dashboard.site import populated
from tests.support.browser import chromium
from tests.support.programs import program

expect.set_options(timeout=30_000)


# Not for the session: Playwright keeps an event loop running on this thread, where other tests start theirs.
@pytest.fixture(scope="module")
def browser():
    with chromium(program("chromium", "install Chromium, or run `make test` as root on Debian")) as started:
        yield started


@pytest.fixture
def page(browser):
    """Fails the test if a script throws, the policy blocks anything, or anything is asked of another host."""
    errors = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
        page.on(
            "request",
            lambda asked: asked.url.startswith(("http://127.0.0.1:", "file:")) or errors.append(asked),
        )
        yield page
    assert not errors


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with populated(tmp_path_factory.mktemp("site") / "data") as server:
        yield server
