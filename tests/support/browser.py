"""Headless Chromium for the web UI's tests."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}
DESKTOP = {"viewport": {"width": 1280, "height": 800}}


@contextmanager
def launch_chromium():
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    assert executable, "Chromium is not installed; `make test` installs it"
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=executable) as browser:
        yield browser


@contextmanager
def open_page(browser, base_url, **context_options):
    """Yield a page. On exit, assert that it had no script error, CSP violation or external request."""
    errors = []

    def check_console_message(message):
        if "Content Security" in message.text:
            errors.append(message.text)

    def check_request(request):
        if not request.url.startswith(base_url):
            errors.append(request.url)

    with browser.new_context(base_url=base_url, **context_options) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", check_console_message)
        page.on("request", check_request)
        yield page
        assert errors == []
