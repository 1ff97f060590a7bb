"""The playground in Chromium, on a real server. tests/deployments/playground has the rest."""

import json
import re

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.browser import (
    GENERATION,
    box,
    chat,
    chromium,
    needs_browser,
    send,
    shared_window,
    try_out,
    watched_page,
    watched_tab,
)
from tests.support.waiting import wait_until

RECITAL = "<img src=nowhere><b>bold</b> &amp;"

pytestmark = needs_browser


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture(scope="module")
def window(browser, server):
    with shared_window(browser, server.url) as context:
        yield context


@pytest.fixture
def page(window, server):
    with watched_tab(window, server.url) as watched:
        yield watched


def visit(page, model):
    page.goto("/")
    page.get_by_label("Model", exact=True).select_option(model)


def never_finish(page):
    """Then the sequences are still there whenever the test looks."""

    def ignore_the_end(route):
        body = route.request.post_data_json | {"ignore_eos": True}
        route.continue_(post_data=json.dumps(body))

    page.route(GENERATION, ignore_the_end)
    page.get_by_label("Max tokens").fill("4000")


def withhold_tokens(page):
    """The server accepts the request and runs it, but the page gets only the headers."""
    page.evaluate("""() => {
        const plainFetch = window.fetch;
        window.fetch = async (url, options) => {
            const response = await plainFetch(url, options);
            if (options.method !== "POST") return response;
            return new Response(response.body.pipeThrough(new TransformStream({ transform() {} })),
                                response);
        };
    }""")


def change_reply(page, url, change):
    page.route(url, lambda route: route.fulfill(json=change(route.fetch().json())))


def smol(server, route):
    return httpx.get(f"{server.url}/v2/models/smol/{route}", timeout=60).json()


def test_the_page_forbids_other_origins_and_offers_the_generating_models(page):
    policy = page.goto("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy
    rules = [rule.split() for rule in policy.split(";")]
    others = [(rule[0], s) for rule in rules for s in rule[1:] if s not in ("'none'", "'self'")]
    assert others == [("img-src", "data:")]  # An attached image is shown from its own bytes.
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
    speed = r"\d+ tokens · first in \d+ ms · [\d.]+ tokens/s"
    expect(page.locator(".assistant .speed")).to_have_text(re.compile(speed))
    expect(page.locator(".assistant .ending")).to_have_text("Stopped.")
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
    wanted = {"temperature": 0.25, "top_p": 0.5, "top_k": 0, "max_tokens": 9, "seed": 0}
    assert body.items() >= wanted.items()
    assert body["stop"] == ["END", "a\nb"]
    expect(page.locator(".assistant .speed")).to_contain_text("3 tokens · first in")

    def said(text):
        return [(m["role"], m["content"]) for m in chat(page, text)["messages"]]

    system, question = ("system", "Be brief."), ("user", "[answer]")
    assert said("[answer]") == [system, ("user", "[stop]"), ("assistant", "r-e-d "), question]
    page.get_by_role("button", name="New chat").click()
    assert said("[answer]") == [system, question]
    expect(page.locator(".message .text")).to_have_text(["[answer]", "It is three."])


def test_a_chat_endpoint_is_left_with_no_session(page, server):
    before = smol(server, "sessions")
    visit(page, "smol")
    page.get_by_label("Max tokens").fill("2")
    chat(page, "Tell a story.")
    page.get_by_label("Number of prompts").select_option("2")
    page.get_by_role("button", name="Send all").click()
    expect(page.locator(".ending")).to_have_text(["Cut off at Max tokens."] * 3)
    wait_until(lambda: smol(server, "sessions") == before)


@pytest.mark.parametrize(("prompts", "sizes", "free"), [(6, [4, 2], 0), (3, [4], 1)])
def test_several_prompts_form_batches(page, server, prompts, sizes, free):
    visit(page, "smol")
    never_finish(page)
    page.get_by_label("Number of prompts").select_option(str(prompts))
    with page.expect_request(GENERATION) as sent:
        page.get_by_role("button", name="Send all").click()
    assert sent.value.post_data_json["chat_template_kwargs"]["enable_thinking"] is False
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
    expect(page.locator(".card .ending")).to_have_text(["Stopped."] * prompts)
    wait_until(lambda: smol(server, "stats")["active_sequences"] == 0)


def test_escape_stops_both_parts_from_anywhere(page, server):
    visit(page, "smol")
    never_finish(page)
    send(page, "Tell a story.")
    page.get_by_label("Number of prompts").select_option("2")
    page.get_by_role("button", name="Send all").click()
    expect(page.locator(".assistant .text:not(:empty), .card .text:not(:empty)")).to_have_count(3)
    page.get_by_role("heading", name="The router's batches").click()
    page.keyboard.press("Escape")
    expect(page.locator(".ending")).to_have_text(["Stopped."] * 3)
    wait_until(lambda: smol(server, "stats")["active_sequences"] == 0)


def test_a_double_click_sends_once(page):
    visit(page, "parrot")
    box(page).fill("[answer]")
    page.get_by_role("button", name="Send", exact=True).dblclick()
    expect(page.locator(".assistant")).to_have_attribute("aria-busy", "false")
    expect(page.locator(".message .text")).to_have_text(["[answer]", "It is three."])
    expect(page.locator(".ending")).to_be_hidden()


def test_before_its_first_token_a_row_is_named_and_stop_gives_the_message_back(page):
    visit(page, "smol")
    never_finish(page)
    withhold_tokens(page)
    send(page, "Tell a story.")
    expect(page.locator(".row .name")).to_have_text(["Chat"])
    expect(page.locator(".assistant .text")).to_be_empty()

    box(page).fill("A short one.")
    page.get_by_role("button", name="Stop").dblclick()
    expect(page.locator("#chat-note")).to_contain_text("Stopped before the reply began")
    expect(box(page)).to_have_value("Tell a story.\nA short one.")
    expect(page.locator(".message")).to_have_count(0)


def test_a_reply_says_why_it_is_empty_or_cut_off(page):
    visit(page, "parrot")
    page.get_by_label("Stop strings").fill("It is")
    chat(page, "[answer]")
    expect(page.locator(".ending")).to_contain_text("began with one of the stop strings")

    page.get_by_role("button", name="New chat").click()
    never_finish(page)
    chat(page, "x" * 1000)
    expect(page.locator(".ending")).to_contain_text("context window is full")


def test_reasoning_is_shown_apart_and_stays_out_of_the_history(page):
    visit(page, "parrot")
    chat(page, "[ponder]")
    expect(page.locator(".assistant .text")).to_have_text("So it is 4.")
    expect(page.locator(".thoughts")).to_be_hidden()
    page.get_by_text("Thinking", exact=True).click()
    expect(page.locator(".thoughts")).to_be_visible()
    expect(page.locator(".thoughts")).to_have_text("Two and <two>.")

    page.get_by_label("Max tokens").fill("2")
    assert chat(page, "[ponder]")["messages"][1] == {"role": "assistant", "content": "So it is 4."}
    expect(page.locator(".thoughts").last).to_have_text("Two and")
    expect(page.locator(".ending").last).to_contain_text("before the thinking was over")


def test_the_chat_and_the_settings_outlive_a_reload_and_the_api_docs(page):
    visit(page, "parrot")
    page.get_by_label("Seed").fill("7")
    page.get_by_label("Number of prompts").select_option("3")
    chat(page, "[answer]")
    box(page).fill("[stop]")

    def by_the_docs():
        page.get_by_role("link", name="API docs").click()
        page.get_by_role("link", name="Playground").click()

    def by_another_model():
        page.get_by_label("Model", exact=True).select_option("smol")
        expect(page.locator(".message")).to_have_count(0)
        page.get_by_label("Model", exact=True).select_option("parrot")

    for leave_and_return in (page.reload, by_the_docs, by_another_model):
        leave_and_return()
        expect(page.locator(".message .text")).to_have_text(["[answer]", "It is three."])
        expect(box(page)).to_have_value("[stop]")
        expect(page.get_by_label("Number of prompts")).to_have_value("3")
    body = chat(page, "[stop]")
    assert (body["model"], body["seed"], len(body["messages"])) == ("parrot", 7, 3)


def test_a_reload_in_the_middle_of_a_turn_keeps_what_there_was(page):
    visit(page, "smol")
    never_finish(page)
    send(page, "Tell a story.")
    expect(page.locator(".assistant .text")).not_to_be_empty()
    page.reload()
    expect(page.locator(".assistant .text")).not_to_be_empty()
    expect(page.locator(".ending")).to_have_text("Stopped.")

    withhold_tokens(page)
    send(page, "Go on.")
    page.reload()
    expect(page.locator(".message")).to_have_count(2)
    expect(box(page)).to_have_value("Go on.")


def test_on_a_phone_a_bad_field_is_in_view_with_its_label(browser, server):
    phone = {"viewport": {"width": 375, "height": 600}, "is_mobile": True, "has_touch": True}
    with watched_page(browser, server.url, **phone) as page:
        visit(page, "parrot")
        for label, value in [("Top-p", "3"), ("Max tokens", ""), ("Stop strings", "a\n" * 65)]:
            page.get_by_label(label).fill(value)
            page.evaluate("scrollTo(0, document.body.scrollHeight)")
            page.get_by_role("button", name="Send all").tap()
            expect(page.locator("#settings-error")).to_contain_text(f"{label} must be")
            for part in (page.locator("#settings-error"), page.locator("label", has_text=label)):
                expect(part).to_be_in_viewport(ratio=1)
            expect(page.locator(".card")).to_have_count(0)
            assert page.evaluate("document.documentElement.scrollWidth") == 375
            page.get_by_label(label).fill("1")
            page.wait_for_timeout(600)  # A sooner tap would be the ignored half of a double tap.


def test_markup_stays_text(page):
    visit(page, "parrot")
    question = "<i>say</i><script>fail()</script>[markup]"
    chat(page, question)
    assert page.locator(".message .text").all_text_contents() == [question, RECITAL]
    expect(page.locator(".text :not(p)")).to_have_count(0)


def test_a_refusal_is_shown_and_its_turn_does_not_count(page):
    visit(page, "parrot")
    too_long = "x" * 1100
    chat(page, too_long)
    expect(page.locator("#chat-error .advice")).to_contain_text("Shorten the message")
    expect(page.locator("#chat-error details")).to_contain_text("1024")
    expect(box(page)).to_have_value(too_long)
    expect(page.locator(".message")).to_have_count(0)
    assert len(chat(page, "[answer]")["messages"]) == 1
    expect(page.locator("#chat-error")).to_be_hidden()


def test_each_failure_says_the_way_out(page):
    def error(status, **fields):
        return {"status": status, "json": {"error": {"message": "as the server has it", **fields}}}

    visit(page, "parrot")
    for reply, advice in [
        (error(400, param="max_tokens"), "Lower Max tokens"),
        (error(400, param="stop.0"), "the value of Stop strings"),
        (error(401), "Reload the page to enter another"),
        (error(429) | {"headers": {"Retry-After": "7"}}, "Try again in 7 s"),
        ({"status": 502, "body": "<h1>Bad Gateway</h1>"}, "Try again in a moment"),
    ]:
        page.route(GENERATION, lambda route, _, reply=reply: route.fulfill(**reply))
        chat(page, "[answer]")
        expect(page.locator("#chat-error .advice")).to_contain_text(advice)
    page.route(GENERATION, lambda route: route.abort())
    page.get_by_role("button", name="Send all").click()
    expect(page.locator("#burst-error")).to_contain_text("Check that it runs")
    expect(page.locator(".card .ending")).to_have_text(["Cut off by an error."] * 6)


@pytest.mark.parametrize(
    ("last_line", "shown"),
    [
        ('data: {"error": {"message": "<b>it broke</b>"}}\n\n', "<b>it broke</b>"),
        ("", "The connection closed before the reply was finished."),
    ],
)
def test_a_failure_inside_a_stream_is_shown_after_the_text(page, last_line, shown):
    def break_off(route):
        first_line = next(line for line in route.fetch().text().split("\n") if "It is" in line)
        route.fulfill(body=f"{first_line}\n\n{last_line}")

    visit(page, "parrot")
    page.route(GENERATION, break_off)
    chat(page, "[answer]")
    expect(page.locator(".assistant .text")).to_have_text("It is")
    expect(page.locator(".assistant .ending")).to_have_text("Cut off by an error.")
    expect(page.locator("#chat-error")).to_contain_text(shown)


def test_a_model_with_no_chat_template_continues_the_text(page):
    change_reply(page, "**/models/parrot", lambda facts: facts | {"has_chat_template": False})
    visit(page, "parrot")
    expect(page.get_by_label("System message")).to_be_disabled()
    assert chat(page, "[answer]")["prompt"] == ["[answer]"]
    assert chat(page, "[stop]")["prompt"] == ["[answer]It is three.[stop]"]
    expect(page.locator(".text *")).to_have_count(0)  # The text is not read as Markdown.


def test_a_server_with_no_generating_endpoint_says_so(page):
    change_reply(page, "**/config", lambda config: config | {"endpoints": config["endpoints"][:1]})
    page.goto("/")
    expect(page.locator("#notice")).to_contain_text("no model that generates text")
    expect(page.locator("main")).to_be_hidden()


def test_the_api_page_executes_its_examples(page):
    """One has an example for each model, and the other has its schema's."""
    page.goto("docs")
    reply = try_out(page, "post", "/v1/chat/completions")
    assert (reply.status, reply.request.post_data_json["model"]) == (200, "smol")
    assert try_out(page, "post", "/v2/models/parrot/infer").status == 200


def test_a_hidden_tab_asks_for_no_stats(browser, server):
    with watched_page(browser, server.url) as page:  # The clock would stay in a shared window.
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
