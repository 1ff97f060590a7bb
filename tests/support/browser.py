import contextlib
import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
NO_BROWSER = "there is no chromium on PATH (on Debian: apt-get install chromium)"
# Left alone, Chromium calls its maker's servers.
FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]

needs_browser = pytest.mark.skipif(
    not CHROMIUM and os.environ.get("CI") != "true",
    reason=f"the playground's tests were left out: {NO_BROWSER}",
)


@contextlib.contextmanager
def chromium():
    assert CHROMIUM, NO_BROWSER
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)
