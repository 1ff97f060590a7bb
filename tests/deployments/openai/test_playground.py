"""The playground, in Chromium."""

import json
import re

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium, needs_browser
from tests.support.waiting import wait_until

RECITAL = "<img src=nowhere><b>bold</b> &amp;"

pytestmark = needs_browser


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with chromium() as started:
        yield started


@pytest.fixture
def page(browser, server):
    """Every test also shows that no script fails, and that no request leaves the server."""
    with browser.new_context(base_url=server.url) as context:
        page = context.new_page()
        urls, failures = [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: failures.append(error))
        yield page
    assert not failures
    assert not [url for url in urls if not url.startswith(f"{server.url}/")]


def visit(page, model):
    page.goto("/")
    page.get_by_label("Model", exact=True).select_option(model)


def send(page, text):
    """Returns the body of the request."""
    page.get_by_label("Message", exact=True).fill(text)
    with page.expect_request("**/infer") as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def chat(page, text):
    body = send(page, text)
    expect(page.locator(".assistant").last).to_have_attribute("aria-busy", "false")
    return body


def never_finish(page):
    """Then the sequences are still there whenever the test looks."""

    def ignore_the_end(route):
        body = route.request.post_data_json | {"ignore_eos": True}
        route.continue_(post_data=json.dumps(body))

    page.route("**/infer", ignore_the_end)
    page.get_by_label("Max tokens").fill("4000")


def change_reply(page, url, change):
    page.route(url, lambda route: route.fulfill(json=change(route.fetch().json())))


def smol(server, route):
    return httpx.get(f"{server.url}/v2/models/smol/{route}", timeout=60).json()


def test_the_page_forbids_other_origins_and_offers_the_generating_models(page):
    policy = page.goto("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy
    sources = {source for rule in policy.split(";") for source in rule.split()[1:]}
    assert sources == {"'none'", "'self'"}
    expect(page.locator("#model option")).to_have_text(["smol", "parrot"])
    expect(page.get_by_role("link", name="API docs")).to_have_attribute("href", "docs")


def test_a_reply_streams_until_stop_frees_its_row(page, server):
    visit(page, "smol")
    never_finish(page)
    send(page, "Tell a story.")
    text = page.locator(".assistant .text")
    expect(text).not_to_be_empty()
    expect(text).not_to_have_text(text.text_content())
    expect(page.locator(".row .name")).to_have_text(["Chat"])

    page.get_by_role("button", name="Stop").click()
    speed = r"\d+ tokens · first in \d+ ms · [\d.]+ tokens/s · stopped"
    expect(page.locator(".assistant .speed")).to_have_text(re.compile(speed))
    expect(page.locator(".row")).to_have_count(0)
    stats = smol(server, "stats")
    assert (stats["active_sequences"], stats["kv_tokens_reserved"]) == (0, 0)


def test_the_controls_and_the_history_reach_the_request(page):
    visit(page, "parrot")
    controls = {
        "Temperature": "0.25",
        "Top-p": "0.5",
        "Max tokens": "9",
        "Seed": "0",
        "Stop strings": "END\na\\nb",
        "System message": "Be brief.",
    }
    for label, value in controls.items():
        page.get_by_label(label).fill(value)
    body = chat(page, "[stop]")
    wanted = {"do_sample": True, "temperature": 0.25, "top_p": 0.5, "max_new_tokens": 9, "seed": 0}
    assert body.items() >= wanted.items()
    assert body["stop"] == ["END", "a\nb"]
    expect(page.locator(".assistant .speed")).to_contain_text("3 tokens · first in")

    def said(text):
        return [(m["role"], m["content"]) for m in chat(page, text)["messages"][0]]

    system, question = ("system", "Be brief."), ("user", "[answer]")
    assert said("[answer]") == [system, ("user", "[stop]"), ("assistant", "r-e-d "), question]
    page.get_by_role("button", name="New chat").click()
    assert said("[answer]") == [system, question]
    expect(page.locator(".message .text")).to_have_text(["[answer]", "It is three."])


def test_a_chat_endpoint_is_left_with_no_session(page, server):
    before = smol(server, "sessions")
    visit(page, "smol")
    page.get_by_label("Max tokens").fill("2")
    with page.expect_response("**/sessions/*") as deletion:
        chat(page, "Tell a story.")
    assert deletion.value.ok
    assert smol(server, "sessions") == before
    expect(page.locator(".assistant .speed")).to_contain_text("reached the token limit")


@pytest.mark.parametrize(("prompts", "sizes", "free"), [(6, [4, 2], 0), (3, [4], 1)])
def test_several_prompts_form_batches(page, server, prompts, sizes, free):
    visit(page, "smol")
    never_finish(page)
    page.get_by_label("Number of prompts").select_option(str(prompts))
    page.get_by_role("button", name="Send all").click()
    expect(page.locator(".row:not(.free, [data-colour=other])")).to_have_count(prompts)
    expect(page.locator(".batch h4")).to_have_text([f"Batch of {size}" for size in sizes])
    expect(page.locator(".row.free")).to_have_count(free)
    expect(page.locator(".card .text:not(:empty)")).to_have_count(prompts)

    def colours(selector, style):
        script = f"() => [...document.querySelectorAll('{selector}')]"
        return set(page.evaluate(f"{script}.map((each) => getComputedStyle(each).{style})"))

    assert colours(".card .text", "color") == colours(".row:not(.free)", "backgroundColor")
    assert len(colours(".card .text", "color")) == prompts
    page.get_by_role("button", name="Stop").click()
    wait_until(lambda: smol(server, "stats")["active_sequences"] == 0)


def test_markup_stays_text(page):
    visit(page, "parrot")
    question = "<i>say</i><script>fail()</script>[markup]"
    chat(page, question)
    assert page.locator(".message .text").all_text_contents() == [question, RECITAL]
    expect(page.locator(".text *")).to_have_count(0)


def test_a_refusal_is_shown_and_its_turn_does_not_count(page):
    visit(page, "parrot")
    too_long = "x" * 1100
    chat(page, too_long)
    expect(page.locator(".assistant .error")).to_contain_text("1024")
    expect(page.get_by_label("Message", exact=True)).to_have_value(too_long)
    assert len(chat(page, "[answer]")["messages"][0]) == 1


@pytest.mark.parametrize(
    ("last_line", "shown"),
    [
        ('{"error": {"message": "<b>it broke</b>"}}\n\n', "<b>it broke</b>"),
        ("", "The connection closed before the reply was finished."),
    ],
)
def test_a_failure_inside_a_stream_is_shown_after_the_text(page, last_line, shown):
    def break_off(route):
        first_line = route.fetch().text().partition("\n")[0]
        route.fulfill(body=f"{first_line}\n\n{last_line}")

    visit(page, "parrot")
    page.route("**/infer", break_off)
    chat(page, "[answer]")
    expect(page.locator(".assistant .text")).to_have_text("It is")
    expect(page.locator(".assistant .error")).to_have_text(shown)


def test_a_model_with_no_chat_template_continues_the_text(page):
    change_reply(page, "**/models/parrot", lambda facts: facts | {"has_chat_template": False})
    visit(page, "parrot")
    expect(page.get_by_label("System message")).to_be_disabled()
    assert chat(page, "[answer]")["prompt"] == ["[answer]"]
    assert chat(page, "[stop]")["prompt"] == ["[answer]It is three.[stop]"]


def test_a_server_with_no_generating_endpoint_says_so(page):
    change_reply(page, "**/config", lambda config: config | {"endpoints": config["endpoints"][:1]})
    page.goto("/")
    expect(page.locator("#notice")).to_contain_text("no model that generates text")
    expect(page.locator("main")).to_be_hidden()


def test_a_hidden_tab_asks_for_no_stats(page):
    page.clock.install()
    page.add_init_script("""
        window.away = true;
        window.polls = 0;
        Object.defineProperty(document, "hidden", { get: () => window.away });
        const plainFetch = window.fetch;
        window.fetch = (url, options) => {
            if (url.endsWith("/stats")) window.polls += 1;
            return plainFetch(url, options);
        };
    """)
    visit(page, "parrot")
    page.clock.run_for(60_000)
    assert page.evaluate("polls") == 0
    page.evaluate("away = false; document.dispatchEvent(new Event('visibilitychange'))")
    expect(page.locator(".replica")).to_have_count(1)
