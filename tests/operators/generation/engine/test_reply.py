import numpy as np

from operators.generation.engine.reply import RunningReply
from operators.generation.options import resolve_options
from operators.generation.text.arguments.function import Function
from operators.generation.text.constraints import json_rule
from operators.generation.text.formats.known import BARE, CALLS_BY_CUE, THINK
from operators.generation.text.replies.reply_format import ReplyFormat
from scheduler.messages import Options
from tests.support.replies import allowed_by
from tests.support.scripted import TOKENIZER, scripted_context


def test_another_engine_can_take_a_reply_over_at_any_token():
    function = Function(("arguments: " + json_rule({"const": {"a": "é"}}),))
    fields = {"functions": dict.fromkeys("fg", function), "requires_call": True, "max_calls": 2}
    form = ReplyFormat(THINK, call_formats=(CALLS_BY_CUE["<|tool_call|>"], BARE), **fields)
    calls = ", ".join(f'{{"name": "{name}", "arguments": {{"a": "é"}}}}' for name in "fg")
    tokens = TOKENIZER.encode(f"<think>é</think>\n<|tool_call|>[{calls}").ids
    context = scripted_context()

    def after(generated):
        options = Options(max_new_tokens=999, reply_format=form)
        reply = RunningReply(options, resolve_options(), context.vocabulary, context.grammars)
        for token in generated:
            reply.push(token)
        return reply

    first, free_steps = after([]), 0
    for count, token in enumerate(tokens):
        second, mask = after(tokens[:count]), first.mask()
        np.testing.assert_equal(second.mask(), mask)
        assert not mask or token in allowed_by(mask)
        assert second.push(token) == first.push(token)
        free_steps += not mask
    assert first.is_whole
    # No grammar holds the thinking, nor the step at which the model may call again or stop.
    assert free_steps == len('é</think>, {"name": "'.encode())
