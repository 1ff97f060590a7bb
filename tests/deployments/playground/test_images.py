"""Images that are attached, pasted or dropped."""

from unittest.mock import patch

import pytest
from PIL import Image
from playwright.sync_api import expect

from operators.interface.image_files import decode, from_data_uri
from tests.support.browser import box, needs_browser
from tests.support.images import base64_of, file_of, part_of, user
from tests.support.scripted_page import ScriptedPage

pytestmark = needs_browser

CAT = Image.new("RGB", (30, 20), "orange")
_GIVE = """(box, [type, data]) => {
    const files = new DataTransfer();
    const bytes = Uint8Array.from(atob(data), (character) => character.charCodeAt(0));
    files.items.add(new File([bytes], "cat.png", { type: "image/png" }));
    box.dispatchEvent(type === "paste"
        ? new ClipboardEvent(type, { clipboardData: files, bubbles: true })
        : new DragEvent(type, { dataTransfer: files, bubbles: true }));
}"""


@pytest.fixture
def seeing(page, stub):
    async def metadata():
        return {"model": "m", "has_chat_template": True, "adapters": [], "reads_images": True}

    with patch.object(stub[1], "metadata", metadata):
        yield ScriptedPage(page).open()


def attach(page, content, name="cat.png"):
    with page.expect_file_chooser() as choosing:
        page.get_by_role("button", name="Attach image").click()
    choosing.value.set_files({"name": name, "mimeType": "image/png", "buffer": content})


def attached(page):
    return page.get_by_label("Attached images").get_by_role("img")


@pytest.mark.parametrize("way", ["attach", "paste", "drop"])
def test_an_image_goes_with_its_message_and_with_later_turns(page, seeing, way):
    if way == "attach":
        attach(page, file_of(CAT))
    else:
        box(page).evaluate(_GIVE, [way, base64_of(CAT)])
    expect(attached(page)).to_have_js_property("naturalWidth", 30)
    seeing.answer("What?", "A cat.")
    assert seeing.history == [user(part_of(CAT), "What?")["content"]]
    expect(attached(page)).to_have_count(0)

    page.reload()
    expect(page.locator("#transcript img")).to_have_js_property("naturalWidth", 30)
    seeing.answer("Sure?", "Yes.")
    assert seeing.history == [user(part_of(CAT), "What?")["content"], "A cat.", "Sure?"]


def test_an_image_comes_back_if_no_reply_begins_and_can_be_removed(page, seeing):
    attach(page, file_of(CAT))
    expect(attached(page)).to_have_count(1)
    seeing.ask("")
    seeing.close()
    page.get_by_role("button", name="Remove cat.png").click()
    seeing.ask("Hi")
    assert seeing.history == ["Hi"]


def test_a_large_photo_is_scaled_down_and_a_broken_file_is_named(page, seeing):
    attach(page, b"no image", "notes.png")
    expect(page.locator("#chat-note")).to_contain_text("notes.png cannot be read")
    attach(page, file_of(CAT.resize((3000, 1500))) + bytes(1_000_000))
    expect(attached(page)).to_have_count(1)
    seeing.ask("What?")
    content = from_data_uri(seeing.history[0][0]["image_url"]["url"])
    assert decode(content, ["JPEG"], 10**7).size == (2048, 1024)


def test_a_chat_outlives_a_reload_without_the_images_that_storage_cannot_hold(page, seeing):
    for count in range(1, 6):
        attach(page, file_of(CAT) + bytes(990_000))
        expect(attached(page)).to_have_count(count)
    seeing.answer("What?", "Cats.")
    page.reload()
    expect(page.locator("#transcript")).to_contain_text("cat.png was too large to keep")
    seeing.ask("Sure?")
    assert seeing.history == ["What?", "Cats.", "Sure?"]


def test_a_model_that_reads_only_text_takes_none(page, model):
    expect(page.get_by_role("button", name="Attach image")).to_be_hidden()
    box(page).evaluate(_GIVE, ["paste", base64_of(CAT)])
    expect(page.locator("#chat-note")).to_have_text("This model cannot see images.")
