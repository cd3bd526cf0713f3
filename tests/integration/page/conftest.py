import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=20_000)  # a first request may compile a kernel


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    """Watched directly, as Playwright does not report Firefox's download of a blob."""
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request, downloads):
    with sync_playwright() as playwright:
        if request.param == "chromium":
            channel, program = None, shutil.which("chromium")
        else:  # this channel drives a stock Firefox, through WebDriver BiDi
            channel, program = "moz-firefox", shutil.which("firefox-esr") or shutil.which("firefox")
        engine = playwright[request.param]
        yield engine.launch(channel=channel, executable_path=program, downloads_path=downloads)


@pytest.fixture
def page(browser):
    """Fails on a script error, a policy violation, or a request to another host."""
    page, problems = browser.new_page(), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on(
        "console", lambda message: "Content Security" in message.text and problems.append(message)
    )
    ours = ("http://127.0.0.1", "data:", "blob:")
    page.on("request", lambda request: request.url.startswith(ours) or problems.append(request))
    yield page
    page.close()
    assert not problems
