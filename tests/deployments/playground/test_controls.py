"""The chat's buttons and box, the number fields, and the picture."""

from playwright.sync_api import expect

from tests.support.browser import box, needs_browser
from tests.support.scripted_page import idle_stats

pytestmark = needs_browser


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def expect_chat(page, *texts):
    expect(page.locator(".message .text")).to_have_text(texts)


def test_the_last_reply_is_tried_again_and_kept_if_no_other_begins(page, model):
    model.answer("One?", "1")
    model.answer("Two?", "3")
    box(page).fill("A draft")
    button(page, "Try again").press("Enter")  # There is one such button, or this would fail.
    expect(button(page, "Edit")).to_have_count(0)
    model.finish("2")
    assert model.history == ["One?", "1", "Two?"]
    expect_chat(page, "One?", "1", "Two?", "2")

    for interrupt in (model.close, page.reload):
        button(page, "Try again").press("Enter")
        expect_chat(page, "One?", "1", "Two?", "")
        interrupt()
        expect_chat(page, "One?", "1", "Two?", "2")
        expect(box(page)).to_have_value("A draft")


def test_the_last_message_is_edited_and_no_text_is_lost_on_the_way(page, model):
    editor = page.get_by_label("Edited message")
    model.answer("One?", "1")
    model.answer("Too?", "What?")
    box(page).fill("A draft")
    button(page, "Edit").press("Enter")
    page.keyboard.type("x")
    expect(editor).to_have_value("Too?x")
    page.keyboard.press("Escape")
    expect(box(page)).to_be_focused()

    button(page, "Edit").press("Enter")
    expect(editor).to_have_value("Too?")
    editor.fill("Two?")
    page.reload()
    expect(editor).to_be_focused()
    page.keyboard.press("Enter")
    model.close()
    expect_chat(page, "One?", "1", "Too?", "What?")
    expect(editor).to_have_value("Two?")

    page.keyboard.press("Enter")
    model.finish("2")
    assert model.history == ["One?", "1", "Two?"]
    expect_chat(page, "One?", "1", "Two?", "2")
    expect(box(page)).to_have_value("A draft")


def test_a_click_on_stop_just_as_a_reply_ends_sends_nothing(page, model):
    model.ask("One?")
    box(page).fill("A draft")
    button(page, "Stop").hover()
    page.mouse.down()
    model.finish("1")
    page.mouse.up()  # This click began before the end, and the next comes after it.
    page.mouse.down()
    page.mouse.up()
    expect(box(page)).to_have_value("A draft")

    button(page, "Send all").press("Enter")
    button(page, "Stop").hover()
    button(page, "Stop").focus()
    place = button(page, "Stop").bounding_box()
    page.locator("#burst-speed").evaluate("(speed) => speed.append('1,000 tokens · '.repeat(4))")
    assert button(page, "Stop").bounding_box() == place
    model.close()
    page.keyboard.press("Enter")
    page.mouse.down()
    page.mouse.up()
    assert len(model.requests) == 2


def test_new_chat_is_undone_also_after_a_reload_or_another_message(page, model):
    model.ask("One?")
    model.write("1")
    expect_chat(page, "One?", "1")
    button(page, "New chat").press("Enter")
    button(page, "New chat").press("Enter")
    expect_chat(page)
    page.reload()
    button(page, "Undo").press("Enter")
    expect_chat(page, "One?", "1")
    expect(page.locator(".ending")).to_have_text("Stopped.")
    expect(page.locator("#previous-chat")).to_be_hidden()

    button(page, "New chat").press("Enter")
    model.answer("Two?", "2")
    for texts in (["One?", "1"], ["Two?", "2"]):
        button(page, "Previous chat").press("Enter")
        expect_chat(page, *texts)


def test_the_box_has_the_focus_and_grows_with_its_text_up_to_a_limit(page, model):
    def heights():
        return box(page).evaluate("(box) => [box.clientHeight, box.scrollHeight]")

    expect(box(page)).to_be_focused()
    empty, _ = heights()
    box(page).fill("word " * 50 + "\n\n")
    shown, needed = heights()
    assert empty < shown == needed
    box(page).fill("line\n" * 100)
    expect(page.get_by_label("Stop strings")).to_be_in_viewport(ratio=1)
    page.keyboard.press("Enter")
    assert heights()[0] == empty
    model.close()  # The message comes back.
    assert heights()[0] > shown


def test_numbers_are_read_as_people_type_them_or_the_problem_is_named(page, model):
    typed = {"Temperature": "0,5", "Top-p": " ,25 ", "Max tokens": "1.000", "Seed": "1 234 567"}
    for label, text in typed.items():
        page.get_by_label(label).clear()
        page.keyboard.type(text)
    model.answer("One?", "1")
    wanted = {"temperature": 0.5, "top_p": 0.25, "max_tokens": 1000, "seed": 1234567}
    assert model.requests[0].items() >= wanted.items()
    expect(page.get_by_label("Max tokens")).to_have_value("1000")

    bad = {"Temperature": "0,5x", "Top-p": "1,5", "Max tokens": "2,5", "Seed": "9007199254740993"}
    for label, text in bad.items():
        page.get_by_label(label).fill(text)
        model.ask("Two?")
        expect(page.locator("#settings-error")).to_contain_text(f"{label} must be")
        page.get_by_label(label).fill("1")
    assert len(model.requests) == 1

    # Each text, as a decimal number and as a whole one.
    readings = {
        "1,000": [1, 1000],
        "0,500": [0.5, None],
        "2,048,000": [None, 2048000],
        "4\u202f096": [None, 4096],
        "１２": [12, 12],
        "256.0": [256, 256],
        "1e3": [1000, 1000],
        "-1": [-1, -1],
        **{text: [None, None] for text in ("1,000.5", "1,2,3", "1 2", "0x10", "Infinity", ",")},
    }
    script = """async (texts) => {
        const { parseNumber } = await import("./playground/numbers.js");
        const read = (text) => [false, true].map((whole) => parseNumber(text, { whole }));
        return JSON.parse(JSON.stringify(texts.map(read)));
    }"""
    assert dict(zip(readings, page.evaluate(script, list(readings)), strict=True)) == readings


def test_the_picture_says_whether_an_unloaded_model_is_on_its_way(page, model, stub):
    stub[1].report = idle_stats() | {"loaded": False, "replicas": []}
    stages = page.locator("#stages")
    expect(stages).to_have_text("The model loads at the next request")
    model.ask("One?")
    expect(stages).to_have_text("The model is loading")
    stub[1].report = idle_stats() | {"loaded": True}
    expect(stages).to_contain_text("1 prefill → 1 decode")


def test_the_picture_says_idle_only_when_nothing_is_computed(page, model, stub):
    batches = page.locator(".batches")
    expect(batches).to_have_text("Idle")
    model.ask("One?")
    assert batches.text_content() == "A request is under way"

    stub[1].report = idle_stats() | {"waiting_sequences": 2}
    expect(batches).to_have_text("2 sequences in the queue")
    stub[1].report = idle_stats() | {"active_sequences": 1}
    expect(batches).to_have_text("Prefill is computing a prompt")

    on_decode = idle_stats() | {"active_sequences": 1}
    row = {"request": "r", "prompt": 0, "copy": 0, "generated": 0}
    on_decode["replicas"][1]["batches"] = [{"size": 1, "sequences": [row], "other_sequences": 0}]
    stub[1].report = on_decode
    expect(page.locator(".row .count")).to_have_text("in prefill")
    expect(page.locator(".counts dd")).to_have_text(["0", "1", "0"])

    stub[1].report = idle_stats()
    model.finish("1")
    expect(batches).to_have_text("Idle")
