"""Stands in for the model behind the playground, so a test decides when each token arrives."""

from playwright.sync_api import expect

from tests.support.browser import box

_HOLD_REQUESTS = """
    window.requests = [];
    const plainFetch = window.fetch;
    window.fetch = async (url, options) => {
        if (options.method !== "POST") return plainFetch(url, options);
        const start = (stream) => {
            requests.push({ body: JSON.parse(options.body), stream });
            options.signal.addEventListener("abort", () => stream.error(options.signal.reason));
        };
        return new Response(new ReadableStream({ start }).pipeThrough(new TextEncoderStream()));
    };
"""


def idle_stats():
    decode = {"stage": "decode", "node": "n", "kv_tokens": 0, "batches": []}
    return {
        "active_sequences": 0,
        "waiting_sequences": 0,
        "kv_tokens_reserved": 0,
        "kv_tokens_parked": 0,
        "kv_tokens_budget": 1000,
        "steps_by_batch_size": {1: 0},
        "replicas": [decode | {"stage": "prefill"}, decode],
    }


class ScriptedPage:
    def __init__(self, page):
        self._page = page
        page.add_init_script(_HOLD_REQUESTS)

    def open(self):
        self._page.goto("/")
        expect(self._page.locator("main")).to_be_visible()
        return self

    @property
    def requests(self):
        """The bodies that were sent since the page was loaded."""
        return self._page.evaluate("requests.map(({ body }) => body)")

    @property
    def history(self):
        return [message["content"] for message in self.requests[-1]["messages"]]

    def ask(self, question):
        box(self._page).fill(question)
        self._page.keyboard.press("Enter")

    def emit(self, line):
        script = "(line) => requests.at(-1).stream.enqueue(JSON.stringify(line) + '\\n')"
        self._page.evaluate(script, line)

    def write(self, text="", **delta):
        self.emit({"choices": [{"delta": {"content": text, **delta}}]})

    def close(self):
        self._page.evaluate("requests.at(-1).stream.close()")
        expect(self._page.locator(".stop:enabled")).to_have_count(0)

    def finish(self, text=""):
        self.emit({"choices": [{"delta": {"content": text}, "finish_reason": "stop"}]})
        self.close()

    def answer(self, question, reply):
        self.ask(question)
        self.finish(reply)
