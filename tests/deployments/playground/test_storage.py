"""What the tab keeps."""

import json

from playwright.sync_api import expect

from tests.support.browser import box, needs_browser
from tests.support.scripted_page import ScriptedPage

pytestmark = needs_browser


def turn(question, text, **reply):
    whole = {"text": text, "reasoning": "", "tokens": 2, "finish": "stop", "ending": ""}
    return {"question": question, "reply": whole | reply, "speed": "2 tokens · first in 9 ms"}


# As 0.2.0 wrote it. 0.1.0 stored nothing.
FORMAT_1 = {
    "model": "tuned",
    "chats": [
        ["stub", [turn("Hello", "Hi")]],
        [
            "tuned",
            [
                turn("One?", "**1**", reasoning="Easy."),
                turn("Two?", "It is", finish=None, ending="Stopped."),
            ],
        ],
    ],
    "draft": "Three?",
    "settings": {
        "temperature": "0.125",
        "topP": "1",
        "maxTokens": "1e3",
        "seed": "",
        "system": "Be brief.",
        "stop": "END",
        "count": "3",
    },
}


def open_with(page, entries):
    stored = {f"tokenloom / {name}": json.dumps(value) for name, value in entries.items()}
    page.add_init_script(f"Object.assign(sessionStorage, {json.dumps(stored)})")
    return ScriptedPage(page).open(), stored


def test_what_an_earlier_release_stored_opens_whole(page):
    model, _ = open_with(page, FORMAT_1)
    expect(page.locator(".message .text")).to_have_text(["One?", "1", "Two?", "It is"])
    expect(page.locator(".thoughts")).to_have_text(["Easy.", ""])
    expect(page.locator(".ending")).to_have_text(["", "Stopped."])
    expect(page.locator(".assistant .speed")).to_have_text(["2 tokens · first in 9 ms"] * 2)
    expect(page.get_by_label("Number of prompts")).to_have_value("3")
    box(page).press("Enter")
    assert model.history == ["Be brief.", "One?", "**1**", "Two?", "It is", "Three?"]
    wanted = {"model": "tuned", "temperature": 0.125, "max_tokens": 1000, "stop": ["END"]}
    assert model.requests[0].items() >= wanted.items()
    page.get_by_label("Model", exact=True).select_option("stub")
    expect(page.locator(".message .text")).to_have_text(["Hello", "Hi"])
    assert page.evaluate("sessionStorage['tokenloom / version']") == "2"


def test_a_later_format_is_neither_read_nor_overwritten(page):
    model, stored = open_with(page, {"version": 3, "chats": {"another": "shape"}})
    model.answer("One?", "1")
    page.evaluate("dispatchEvent(new Event('pagehide'))")
    assert page.evaluate("({ ...sessionStorage })") == stored


def test_the_cards_outlive_a_reload_and_another_model(page, model):
    page.get_by_label("Number of prompts").select_option("2")
    page.get_by_role("button", name="Send all").press("Enter")
    pieces = [("*Once*", "stop"), ("Knead", None)]
    generations = [
        {"prompt_index": index, "text": text, "token_ids": [1], "finished_reason": reason}
        for index, (text, reason) in enumerate(pieces)
    ]
    model.emit({"generations": generations})
    expect(page.locator(".card .text")).to_have_text(["Once", "Knead"])

    def by_another_model():
        page.get_by_label("Model", exact=True).select_option("tuned")
        expect(page.locator(".card")).to_have_count(0)
        page.get_by_label("Model", exact=True).select_option("stub")

    for leave_and_return in (page.reload, by_another_model):
        leave_and_return()
        prompts = ["Tell a lighthouse story.", "How do I bake bread?"]
        expect(page.locator(".card > h3")).to_have_text(prompts)
        expect(page.locator(".card .text")).to_have_text(["Once", "Knead"])
        expect(page.locator(".card .ending")).to_have_text(["", "Stopped."])
        expect(page.locator("#burst-speed")).to_contain_text("2 tokens")
