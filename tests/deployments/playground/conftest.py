"""The playground's own behaviour, on a server without Ray. Each test writes the model's replies."""

import pytest

from tests.support.browser import chromium, shared_window, watched_tab
from tests.support.scripted_page import ScriptedPage, idle_stats
from tests.support.stub_server import stub_server


@pytest.fixture(scope="package")
def stub():
    with stub_server() as (url, endpoint):

        async def metadata():
            return {"model": "org/stub", "has_chat_template": True, "adapters": ["tuned"]}

        async def stats():
            return endpoint.report

        endpoint.metadata, endpoint.stats = metadata, stats
        yield url, endpoint


@pytest.fixture(scope="package")
def window(stub):
    with chromium() as browser, shared_window(browser, stub[0]) as context:
        yield context


@pytest.fixture
def page(window, stub):
    url, endpoint = stub
    endpoint.report = idle_stats()
    with watched_tab(window, url) as watched:
        yield watched


@pytest.fixture
def model(page):
    """It has opened the playground."""
    return ScriptedPage(page).open()
