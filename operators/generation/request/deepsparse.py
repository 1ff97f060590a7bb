"""DeepSparse's API as an adapter: its input to a request, and events to its outputs."""

import uuid
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from datetime import datetime
from typing import Any

import numpy as np

from operators.generation.engine.scores import Scores
from operators.generation.images.parts import without_images
from operators.generation.options import GenerationOptions, given_options
from operators.generation.request import schemas
from operators.generation.request.events import Completion, EventStream, Reply, Started
from operators.generation.request.request import GenerationRequest
from operators.generation.request.schemas import TextGenerationInput, TextGenerationOutput
from operators.generation.text.chat_template import Conversation
from operators.graph.remote import remote_request
from operators.interface.errors import FieldError
from operators.interface.validation import parse

# The first group is empty, and comes once the request is accepted.
Outputs = AsyncGenerator[list[TextGenerationOutput], None]


def parse_input(schema: type[TextGenerationInput], fields: object) -> TextGenerationInput:
    inp = parse(schema, fields)
    if isinstance(inp, schemas.ChatInput) and inp.session_ids is None:
        inp.session_ids = [str(uuid.uuid4()) for _ in range(inp.num_prompts)]
    return inp


def parse_remote(schema: type[TextGenerationInput], body: object) -> TextGenerationInput:
    """Parse what came from another process, which may neither name a file nor send code."""
    if isinstance(body, TextGenerationInput):
        body = dict(body)
    if isinstance(body, Mapping) and body.get("callback") is not None:
        raise FieldError(
            "callback",
            "only works in a Pipeline in your own process; "
            "here, stream the reply and close the stream to stop it",
        )
    with remote_request():
        return parse_input(schema, body)


def to_request(inp: TextGenerationInput) -> GenerationRequest:
    options = given_options(inp.generation_config) | given_options(inp)
    variables = inp.chat_template_kwargs or {}
    conversations = [Conversation(messages, inp.tools, variables) for messages in _messages(inp)]
    return GenerationRequest(
        prompts=conversations or schemas.as_prompt_list(inp.prompt),
        options=GenerationOptions.model_construct(**options | given_options(inp.generation_kwargs)),
        use_endpoint_config=inp.generation_config is None,
        adapter=inp.model,
        sessions=(inp.session_ids or ()) if isinstance(inp, schemas.ChatInput) else (),
        score_prompt=inp.include_prompt_logits,
        truncate_prompt=inp.fixed_sequences_length,
        echo_prompt=inp.return_input_tokens,
        interleave=inp.interleave,
        callback=inp.callback,
    )


async def to_outputs(
    inp: TextGenerationInput, events: EventStream, window: int, pad_id: int
) -> Outputs:
    """A chunk for each token, or the one whole output."""
    async with aclosing(events):
        reply = Reply(await anext(events), streaming=inp.streaming)
        started = reply.started
        prompts = inp.prompt or without_images(_messages(inp))
        fields: dict[str, Any] = {"id": started.id, "prompts": prompts}
        fields["prompt_tokens"] = [len(tokens) for tokens in started.prompts]
        if inp.return_input_tokens:
            width = window if inp.fixed_sequences_length else 0
            fields["input_tokens"] = _input_tokens(started, width, pad_id)
        if inp.fixed_sequences_length or any(started.truncated_tokens):
            fields["truncated_tokens"] = started.truncated_tokens
        yield []
        async for group in events:
            if texts := [_text(part, started.copies, inp.streaming) for part in reply.add(group)]:
                fields |= {"created": datetime.now(), "cached_tokens": reply.usage.cached_tokens}
                each = [[t] for t in texts] if inp.streaming else [_all(texts, started.copies)]
                yield [_output(inp, generations, fields) for generations in each]


async def only_output(outputs: Outputs) -> TextGenerationOutput:
    """The result of a request that is not streamed."""
    [output] = [output async for group in outputs for output in group]
    return output


def _messages(inp: TextGenerationInput) -> list[list[dict[str, Any]]]:
    return [[m.model_dump(exclude_none=True) for m in each] for each in inp.messages or ()]


def _output(inp: TextGenerationInput, texts: Any, fields: dict[str, Any]) -> TextGenerationOutput:
    if not isinstance(inp, schemas.ChatInput):
        return TextGenerationOutput(generations=texts, **fields)
    ids = [(inp.session_ids or [])[text.prompt_index] for text in texts]
    sequences = [text.text for text in texts]
    return schemas.ChatOutput(generations=texts, session_ids=ids, sequences=sequences, **fields)


def _text(completion: Completion, copies: int, streaming: bool) -> schemas.GeneratedText:
    finish = completion.finish
    text = schemas.GeneratedText(
        text=completion.text,
        finished=finish is not None,
        finished_reason=finish.reason if finish else None,
        token_ids=completion.token_ids,
        prompt_index=completion.sequence // copies,
        sequence_index=completion.sequence % copies,
    )
    scores = Scores.joined(completion.scores) if completion.scores else None
    if scores and scores.logits.shape[1]:  # DeepSparse streams them as [1, rows, vocabulary].
        text.score = scores.logits[None] if streaming else scores.logits
    if scores and scores.logprobs.shape[1]:
        text.logprobs, text.top_logprobs = scores.as_lists()
    return text


def _all(texts: list[schemas.GeneratedText], copies: int) -> Any:
    """With scores padded to one length, and nested by prompt if there are several copies."""
    longest = max(len(text.score) if text.score is not None else 0 for text in texts)
    for text in texts:
        if text.score is not None and len(text.score) < longest:
            text.score = np.pad(text.score, [(0, longest - len(text.score)), (0, 0)])
    nested = [texts[start : start + copies] for start in range(0, len(texts), copies)]
    return texts if copies == 1 else nested


def _input_tokens(started: Started, min_width: int, pad_id: int) -> dict[str, np.ndarray]:
    rows = [tokens for tokens in started.prompts for _ in range(started.copies)]
    ids = np.full((len(rows), max(min_width, *map(len, rows))), pad_id, np.int64)
    mask = np.zeros_like(ids)
    for index, tokens in enumerate(rows):
        ids[index, -len(tokens) :] = tokens
        mask[index, -len(tokens) :] = 1
    return {"input_ids": ids, "attention_mask": mask}
