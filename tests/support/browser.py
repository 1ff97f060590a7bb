import contextlib
import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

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
GENERATION = re.compile(r"/(infer|chat/completions)$")

needs_browser = pytest.mark.skipif(
    not CHROMIUM and os.environ.get("CI") != "true",
    reason=f"the playground's tests were left out: {NO_BROWSER}",
)


@contextlib.contextmanager
def chromium():
    assert CHROMIUM, NO_BROWSER
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)


@contextlib.contextmanager
def watched_page(browser, url, **options):
    with (
        browser.new_context(base_url=f"{url}/", **options) as context,
        watched_tab(context, url) as page,
    ):
        yield page


@contextlib.contextmanager
def shared_window(browser, url):
    """A tab opens much faster in a window that is open already, and has its own sessionStorage."""
    with browser.new_context(base_url=f"{url}/") as context:
        context.new_page()
        yield context


@contextlib.contextmanager
def watched_tab(context, url):
    """It also checks that no script fails or is blocked, and that all requests stay under `url`."""
    with context.new_page() as page:
        urls, failures, messages = [], [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: failures.append(error))
        page.on("console", lambda message: messages.append(message.text))
        yield page
    assert not failures
    assert not [text for text in messages if "Content Security Policy" in text]
    assert not [each for each in urls if not f"{each}/".startswith(f"{url}/")]


def box(page):
    return page.get_by_label("Message", exact=True)


def send(page, text):
    """Sends a message from the playground. Returns the body of the request."""
    box(page).fill(text)
    with page.expect_request(GENERATION) as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def chat(page, text):
    """The same, and waits for the end."""
    body = send(page, text)
    expect(page.locator("#stop")).to_be_disabled()
    return body


def try_out(page, method, path):
    """Calls a route from the API docs. Returns the response."""
    block = page.locator(f'.opblock-{method}:has([data-path="{path}"])')
    block.locator(".opblock-summary-control").click()
    block.get_by_role("button", name="Try it out").click()
    with page.expect_response(f"**{path}") as answered:
        block.get_by_role("button", name="Execute").click()
    return answered.value
