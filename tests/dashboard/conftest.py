import shutil

import pytest
import serving
from playwright.sync_api import expect, sync_playwright

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


@pytest.fixture(scope="module")
def browser(need):
    """Playwright keeps an event loop running in this thread, so it must not outlive the module."""
    found = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    need(found, "chromium is not on the PATH")
    expect.set_options(timeout=serving.PATIENCE * 1000 / 2)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found, args=QUIET)


@pytest.fixture
def page(browser):
    """It confirms what is asked. Any alert, script error or outside request fails the test."""
    faults = []

    def answer(dialog):
        if dialog.type != "confirm":
            faults.append(dialog.message)
        dialog.accept()

    def check(request):
        if not request.url.startswith(("http://127.0.0.1:", "file:", "data:")):
            faults.append(request.url)

    with browser.new_context() as context:
        context.set_default_timeout(serving.PATIENCE * 1000 / 2)
        context.on("dialog", answer)
        context.on("request", check)
        context.on("weberror", lambda event: faults.append(event.error))
        context.on("console", lambda line: "Security Policy" in line.text and faults.append(line))
        yield context.new_page()
    assert not faults
