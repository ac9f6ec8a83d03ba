import shutil

import pytest


@pytest.fixture
def browser():
    """Chromium. A test that asks for it is skipped where it or Playwright is missing."""
    api = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def open_page(browser):
    """Opens a file with no network, and waits for its plots. A request to the network or a script error fails."""
    faults = []

    def opened(path, width=1280):
        tab = browser.new_context(offline=True, viewport={"width": width, "height": 900}).new_page()
        tab.set_default_timeout(120_000)
        tab.on("request", lambda request: request.url.startswith("http") and faults.append(request.url))
        tab.on("pageerror", lambda error: faults.append(error))
        tab.goto(path.absolute().as_uri())
        tab.wait_for_function(
            "[...document.querySelectorAll('.perflab-figure > div')].every(plot => plot.querySelector('.infolayer'))"
        )
        return tab

    yield opened
    assert faults == []
