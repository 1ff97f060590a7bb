"""What no template shows: formats that it asks for but never writes, and the habits of models."""

from dataclasses import replace
from itertools import product

import regex

from operators.generation.text.formats.layout import (
    ID,
    INDEX,
    CallFormat,
    Layout,
    Members,
    Section,
    Spellings,
)
from operators.generation.text.formats.patterns import MARKER, is_bare

_NAME_KEY, _ARGUMENTS_KEY, _ID_KEY = '{"name": "', '", "arguments": ', f', "id": "{ID}"'
_WRAPPER = regex.compile(rf"\s*(?:{MARKER.pattern})\s*(?=<\w+=$)")
_MARKED_ID = regex.compile(rf"(?:{MARKER.pattern}){regex.escape(ID)}(?=.)")


def with_habits(form: CallFormat) -> CallFormat:
    """Adds the spellings that models use although their templates do not."""
    [middle], closing, openings = form.middle, form.closing[0], list(form.opening)
    if wrapper := _WRAPPER.match(openings[0]):  # Qwen3-Coder often leaves `<tool_call>` out.
        openings.append(openings[0][wrapper.end() :])
    typed = '{"type": "function", "name": "'
    openings += [each.replace(_NAME_KEY, typed) for each in openings]
    middles = [
        middle,
        middle.replace('"arguments"', '"parameters"'),
        middle.replace('"parameters"', '"arguments"'),
        _MARKED_ID.sub("", middle),  # Mistral's models leave the ids to the server.
    ]
    closings = list(form.closing)
    if not form.members and (plain := closing.removeprefix(_ID_KEY)).startswith("}"):
        closings += [plain, _ID_KEY + plain]
    return replace(
        form,
        opening=_unique(openings),
        middle=_unique(middles),
        closing=_unique(closings),
        next_opening=_unique(
            [*form.next_opening, *(f"; {o}" for o in openings if o and is_bare(o))]
        ),
    )


def _unique(spellings: list[str]) -> Spellings:
    return tuple(dict.fromkeys(spellings))


def _json_calls(opening: str, closing: str, separator: str = "", ending: str = "") -> CallFormat:
    later = (separator + _NAME_KEY,) if separator else ()
    form = CallFormat((opening + _NAME_KEY,), (_ARGUMENTS_KEY,), (closing,), later, ending)
    return with_habits(form)


BARE = _json_calls("", "}")  # Llama 3 is asked for this, and small models fall into it.
PYTHON_TAG = _json_calls("<|python_tag|>", "}")  # Llama 3 may put this before a bare call.
HERMES = _json_calls("<tool_call>\n", "}\n</tool_call>", "\n<tool_call>\n")
_GRANITE_3 = _json_calls("<|tool_call|>[", "}", ", ", "]")
_LFM2 = CallFormat(
    ("<|tool_call_start|>[",),
    ("(",),
    (")",),
    (", ",),
    "]<|tool_call_end|>",
    Members("", ", ", ("=",)),
)
_KIMI = CallFormat(
    opening=("<|tool_calls_section_begin|><|tool_call_begin|>functions.",),
    middle=(f":{INDEX}<|tool_call_argument_begin|>",),
    closing=("<|tool_call_end|>",),
    next_opening=("<|tool_call_begin|>functions.",),
    ending="<|tool_calls_section_end|>",
)
_DEEPSEEK = CallFormat(
    opening=("<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>",),
    middle=("\n```json\n",),
    closing=("\n```<｜tool▁call▁end｜>",),
    next_opening=("\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>",),
    ending="<｜tool▁calls▁end｜>",
)
# For a template that writes no calls, or only for messages that transformers cannot pass on.
# The first text that its source has decides.
CALLS_BY_CUE = {
    "<|tool_call|>": _GRANITE_3,
    "List of tools: ": _LFM2,
    "<|tool_calls_section_begin|>": _KIMI,
    "<｜tool▁calls▁begin｜>": _DEEPSEEK,
    "<function=": None,  # These two show that what follows `<tool_call>` is not JSON.
    "<arg_key>": None,
    "<tool_call>": HERMES,
}

THINK = Section(("<think>",), ("</think>",))
# For a template that writes no thinking, or not all of its delimiters.
_SECTIONS_BY_CUE = {
    "<response></response>": Layout(THINK, Section((), ("</response>",)), None, ("<response>",)),
    "[BEGIN FINAL RESPONSE]": Layout(
        Section(("Here are my reasoning steps:",), ("[BEGIN FINAL RESPONSE]",)),
        Section((), ("[END FINAL RESPONSE]",)),
    ),
    "<|inner_prefix|>": Layout(
        Section(("<|inner_prefix|>",), ("<|inner_suffix|>",), holds_calls=True)
    ),
    "[THINK]": Layout(Section(("[THINK]",), ("[/THINK]",))),
    "<think>": Layout(THINK),
    "</think>": Layout(THINK),
}
_THINKING_TAG = regex.compile(r"</?((?:\w+[:|_])?(?:think|thinking|thought|reasoning))>")


def sections_named_in(source: str) -> Layout:
    """The delimiters of thinking and of answers that a template's text mentions."""
    for cue, layout in _SECTIONS_BY_CUE.items():
        if cue in source:
            return layout
    tag = _THINKING_TAG.search(source)
    return Layout(Section((f"<{tag[1]}>",), (f"</{tag[1]}>",))) if tag else Layout()


def _joined(*choices: Spellings) -> Spellings:
    return tuple(map("".join, product(*choices)))


# Harmony is gpt-oss's format. A reply is several messages, and the template shows only one of the
# ways to write a message's header.
HARMONY_CUE = "<|channel|>analysis<|message|>"
_START, _BODY = ("", "<|start|>assistant"), ("<|message|>",)
_CHANNEL = ("<|channel|>commentary", "<|channel|>analysis", "")
_TYPE = (" json", " <|constrain|> json", " <|constrain|> JSON", " code", "")
HARMONY = Layout(
    thinking=Section(_joined(_START, ("<|channel|>analysis",), _BODY), ("<|end|>",)),
    answer=Section(
        _joined(_START, ("<|channel|>final",), _TYPE[::-1], _BODY), ("<|end|>", "<|return|>")
    ),
    calls=CallFormat(
        opening=_joined(_START, _CHANNEL[::-1], (" to=functions.",)),
        middle=_joined(_CHANNEL, _TYPE, _BODY),
        ending="<|end|>",
    ),
    free_openings=_joined(_START, ("<|channel|>commentary",), _BODY),
    stops=("<|return|>", "<|call|>"),
)
