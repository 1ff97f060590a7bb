"""Round trips of calls and thinking through each chat template in a folder. It needs no model.

    python -m benchmarks.formats FOLDER

Each template writes sample replies, which are then read as a model's output: whole, a character at
a time, and a token at a time under the grammar. The tokenizer has a token for each byte, and a
special token for each marker that the template writes.
"""

import argparse
import json
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.common import print_table
from operators.generation.text.formats.patterns import MARKER
from operators.generation.text.formats.samples import beyond
from operators.interface.errors import FieldError
from tests.support.replies import Message, Replies

Json = dict[str, Any]

_ROW = {"type": "object", "properties": {"id": {"type": "integer"}, "tag": {"type": "string"}}}
_PROPERTIES = {
    "code": ({"type": "string"}, '  if a < b:\n\tprint("żółw 🐢")  # C:\\dir, it\'s\n'),
    "count": ({"type": "integer"}, -12),
    "digits": ({"type": "string"}, "123"),
    "flag": ({"type": "boolean"}, True),
    "limit": ({"anyOf": [{"type": "number"}, {"type": "null"}]}, None),
    "rows": ({"type": "array", "items": _ROW}, [{"id": 1, "tag": "a, b"}, {}]),
    "truth": ({"type": "string", "enum": ["true", "false"]}, "true"),
    "where": ({"type": "object"}, {"deep": [0.5, False, "x"]}),
}
SCHEMAS = {key: schema | {"description": key} for key, (schema, _) in _PROPERTIES.items()}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": name, "parameters": parameters}}
    for name, parameters in {
        "run-code": {"type": "object", "properties": SCHEMAS, "required": ["code"]},
        "get_time": {"type": "object", "properties": {}},
    }.items()
]
CALLS = [("run-code", {key: value for key, (_, value) in _PROPERTIES.items()}), ("get_time", {})]
USER = {"role": "user", "content": "Please help."}
THOUGHT, ANSWER = "Let me see.\n\nYes.", "Here it is."
CHECKS = ("calls", "prompt", "second turn", "thinking")


class Template:
    """Each check returns "yes", what went wrong, or nothing if the template gives it no sample."""

    def __init__(self, source: str, folder: Path) -> None:
        plain = Replies(source, folder / "plain")
        self._thinking_on = plain.traits.efforts["high"]
        # A tag that is named after an argument is no marker, and nested ones would look like some.
        flat = [("run-code", {"code": "a", "count": 1}), CALLS[1]]
        samples = [Message(THOUGHT, ANSWER), Message(THOUGHT, "", flat), Message("", "", flat[:1])]
        written = "".join(_rendered(plain, message, self._thinking_on) for message in samples)
        written = re.sub(r"run-code|get_time|" + "|".join(SCHEMAS), " ", written)
        self._replies = Replies(source, folder / "marked", set(MARKER.findall(written)))

    def calls(self) -> str:
        sample = self._call_sample()
        return self._round_trip(*sample, ("auto", "required")) if sample else ""

    def prompt(self) -> str:
        """A template that lists no tools gets a description of them, and so cannot be equal."""
        messages = [{"role": "system", "content": "Be brief."}, USER]
        expected = self._replies.reference(messages, TOOLS, add_generation_prompt=True)
        if not self._call_sample() or "get_time" not in expected:
            return ""
        return "yes" if self._replies.prompt(messages, TOOLS) == expected else "differs"

    def second_turn(self) -> str:
        """The call goes back with its result, and the prompt must go on from what was written."""
        if not (sample := self._call_sample()):
            return ""
        replies, message = self._replies, Message(THOUGHT, "", sample[1].calls)
        if THOUGHT not in (text := self._own_text(message, variables := self._thinking_on)):
            text, message, variables = sample
        read = replies.read([text], replies.format_of([USER], TOOLS, **variables))
        written = replies.prompt([USER], TOOLS, **variables) + text
        if replies.prompt([USER, *_with_results(read)], TOOLS, **variables).startswith(written):
            return "yes"
        # The template itself may write an earlier turn differently from the latest.
        said, *results = _with_results(message)
        history = [USER, _shaped(replies, said), *results]
        own = replies.reference(history, TOOLS, add_generation_prompt=True, **variables)
        return "differs" if own.startswith(written) else ""

    def thinking(self) -> str:
        for message in (Message(THOUGHT, ANSWER), Message(THOUGHT, "", CALLS[:1])):
            if THOUGHT in (text := self._own_text(message, self._thinking_on)):
                return self._round_trip(
                    text, _as_written(message, text), self._thinking_on, ("auto",)
                )
        return ""

    def _call_sample(self) -> tuple[str, Message, Json] | None:
        for calls in (CALLS, CALLS[:1]):
            text = self._own_text(message := Message("", "", calls), {})
            if all(name in text for name, _ in calls):
                return text, _as_written(message, text), {}
        return None

    def _own_text(self, message: Message, variables: Json) -> str:
        """What a model would write for this message: the part after the prompt."""
        replies = self._replies
        prompt = _after_question(replies, [], variables | {"add_generation_prompt": True})
        whole = _rendered(replies, message, variables)
        text, unwritten = beyond(whole, prompt), beyond(prompt, whole)
        # Command R puts instructions between the chat and the prompt's last marker.
        if (first := MARKER.match(text)) and unwritten.endswith(first[0]):
            text = text[first.end() :]
        if message.calls:
            return text
        # The last marker ends the turn, and a server's tokenizer declares that as an end token.
        before, answer, turn_end = text.partition(ANSWER)
        markers = [marker.start() for marker in MARKER.finditer(turn_end)]
        return before + answer + turn_end[: max(markers, default=0)].rstrip()

    def _round_trip(
        self, text: str, expected: Message, variables: Json, choices: Iterable[str]
    ) -> str:
        for choice in choices:
            form = self._replies.format_of([USER], TOOLS, choice=choice, **variables)
            readings = {"tokens": lambda form=form: self._replies.generate(text, form)}
            if choice == "auto":
                readings["whole"] = lambda form=form: self._replies.read([text], form)
                readings["characters"] = lambda form=form: self._replies.read(text, form)
            for way, read in readings.items():
                try:
                    if read() != expected:
                        return f"misread ({way}, {choice})"
                except ValueError as error:
                    return f"{str(error)[:60]!r} ({choice})"
        return "yes"


def _as_written(message: Message, text: str) -> Message:
    """MiniMax M3's template leaves out an argument that is null, so no reader could find it."""
    calls = [
        (name, {key: value for key, value in arguments.items() if value is not None or key in text})
        for name, arguments in message.calls
    ]
    return message._replace(calls=calls)


def _rendered(replies: Replies, message: Message, variables: Json) -> str:
    return _after_question(replies, [_shaped(replies, message.as_history())], variables)


def _after_question(replies: Replies, messages: list[Json], variables: Json) -> str:
    """A template that fails on these tools, as some do on an array, gets none."""
    texts = (replies.reference([USER, *messages], tools, **variables) for tools in (TOOLS, []))
    return next(filter(None, texts), "").partition(USER["content"])[2]


def _shaped(replies: Replies, said: Json) -> Json:
    """The message as its template reads it."""
    for call in said.get("tool_calls", ()):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return replies.traits.shape.applied(said)


def _with_results(message: Message) -> list[Json]:
    said = message.as_history()
    ids = [call["id"] for call in said.get("tool_calls", ())]
    return [said, *({"role": "tool", "tool_call_id": id, "content": "Done."} for id in ids)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="It has a .jinja file for each template.")
    rows = []
    for path in sorted(parser.parse_args().folder.glob("*.jinja")):
        with tempfile.TemporaryDirectory() as folder:
            template = Template(path.read_text("utf-8"), Path(folder))
            checks = (template.calls, template.prompt, template.second_turn, template.thinking)
            try:
                rows.append([path.stem, *(check() for check in checks)])
            except FieldError as error:
                rows.append([path.stem, f"refused: {error.problem[:80]}", "", "", ""])
    columns = list(zip(*rows, strict=True))[1:]
    totals = (f"{column.count('yes')} of {sum(map(bool, column))}" for column in columns)
    print_table(["Template", *CHECKS], [*rows, ["All", *totals]])


if __name__ == "__main__":
    main()
