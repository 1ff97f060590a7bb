"""How a reply is shown and copied."""

import hashlib
import re

from playwright.sync_api import expect

from tests.support.browser import box, needs_browser
from tests.support.server import ROOT

pytestmark = needs_browser

CODE = 'if a < b:\n    print("<b>' + "long " * 40 + '")'
REPLY = f"""# Steps

3. Take **two** `eggs`
4. Stir
   - well

| Item | Count |
|---|--:|
| {"egg" * 30} | 2 |

```python
{CODE}
```

Roses are red,
violets are blue."""


def test_the_library_is_the_file_of_the_release_that_the_docs_name():
    library = (ROOT / "deployments/playground/static/vendor/markdown-it.esm.min.mjs").read_bytes()
    [version] = re.findall(r"markdown-it@([\d.]+)", (ROOT / "docs/playground.md").read_text())
    assert library.startswith(f"/*! markdown-it {version} ".encode())
    digest = "b3f1c42a8d418fd92e2007021f87e6e38b40a235eb377636f93d30627ce5723e"
    assert hashlib.sha256(library).hexdigest() == digest


def test_markdown_is_rendered_while_it_streams_and_fits_a_phone(page, model):
    page.set_viewport_size({"width": 375, "height": 600})
    text = page.locator(".assistant .text")
    model.ask("**How?**")
    cut = REPLY.index("print")
    for piece in (REPLY[:20], REPLY[20:55], REPLY[55:cut]):  # These end inside ** and a table.
        model.write(piece)
        page.evaluate("new Promise(requestAnimationFrame)")
    expect(text.locator("pre")).to_have_text("if a < b:")
    text.get_by_role("button", name="Copy code").focus()
    page.evaluate("getSelection().selectAllChildren(document.querySelector('.text strong'))")
    model.finish(REPLY[cut:])

    expect(text.get_by_role("button", name="Copy code")).to_be_focused()
    assert page.evaluate("String(getSelection())") == "two"
    expect(text.get_by_role("heading")).to_have_text("Steps")
    expect(text.locator("ol[start='3'] > li")).to_have_text(["Take two eggs", "Stirwell"])
    expect(text.get_by_role("cell", name="2")).to_have_css("text-align", "right")
    assert text.locator("pre").text_content() == CODE
    assert text.locator("p").inner_text() == "Roses are red,\nviolets are blue."
    expect(page.locator(".user .text")).to_have_text("**How?**")
    for part in ("html", "#transcript"):
        assert page.locator(part).evaluate("(part) => part.scrollWidth === part.clientWidth")
    streamed = text.inner_html()
    page.reload()
    assert text.inner_html() == streamed


def test_html_stays_text_and_only_plain_links_are_made(page, model):
    literal = [
        "<script>fail()</script> <img src=x onerror=fail()> <!-- note --> &lt;",
        "[a](javascript:fail()) [b](JaVaScRiPt&colon;fail()) <javascript:fail()>",
        "[c](data:text/html,x) ![d](data:image/png;base64,AA) [e](/config) ![f](config)",
    ]
    linked = [
        "![cat](http://localhost:9/cat.png)",
        "[![badge](http://localhost:9/badge.png)](http://localhost:9/home)",
        "[1]: http://localhost:9/source",
    ]
    model.answer("Show me.", "\n\n".join(literal + linked))
    text = page.locator(".assistant .text")
    shown = [*literal, "Image: cat", "Image: badge", linked[2]]
    assert text.locator("p").all_text_contents() == shown
    expect(text.locator(":not(p, a)")).to_have_count(0)
    links = text.locator("a").evaluate_all("(all) => all.map((a) => [a.href, a.target, a.rel])")
    assert links == [
        [f"http://localhost:9/{path}", "_blank", "noopener noreferrer"]
        for path in ("cat.png", "home", "source")
    ]


def test_a_reply_and_its_code_are_copied_with_and_without_the_clipboard_api(page, model):
    def pasted(name):
        button = page.get_by_role("button", name=name, exact=True).element_handle()
        button.press("Enter")
        page.wait_for_function("(button) => button.textContent === 'Copied'", arg=button)
        assert button.evaluate("(button) => button === document.activeElement")
        box(page).clear()
        box(page).press("ControlOrMeta+V")
        return box(page).input_value()

    model.ask("How?")
    model.write(reasoning_content="Let me think.")
    model.finish(REPLY)
    assert (pasted("Copy"), pasted("Copy code")) == (REPLY, CODE)
    page.reload()
    # Browsers leave it out on plain HTTP from another host.
    assert page.evaluate("delete Navigator.prototype.clipboard, navigator.clipboard") is None
    assert (pasted("Copy"), pasted("Copy code")) == (REPLY, CODE)


def test_thinking_is_folded_until_the_reader_opens_it(page, model):
    model.ask("Why?")
    model.write(reasoning_content="Two and")
    expect(page.locator("summary")).to_have_text("Thinking…")
    expect(page.locator(".thoughts")).to_be_hidden()
    page.locator("summary").press("Enter")
    model.write(reasoning_content=" two.")
    model.finish("Four.")
    expect(page.locator("summary")).to_have_text("Thinking")
    expect(page.locator(".thoughts")).to_be_visible()
    expect(page.locator(".thoughts")).to_have_text("Two and two.")
