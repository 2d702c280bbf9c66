"""One Chromium for each test module of the web UI."""

import pytest
from playwright.sync_api import expect

from support.browser import launch_chromium

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser
