"""Turns a body and the items of its conversation into a `GenerationRequest`."""

from collections.abc import Sequence

from deployments.endpoints.admission import MAX_PROMPT_BYTES, sizes_of
from deployments.endpoints.generation import GenerationEndpoint
from deployments.endpoints.large_bodies import note_size, off_loop_if_large
from deployments.openai.reply import Json
from deployments.openai.responses.items import chat_messages
from deployments.openai.responses.schemas import ResponseBody
from deployments.openai.responses.tools import Toolset
from deployments.openai.schemas import DEFAULTS
from operators.generation.request.chat import chat_request
from operators.generation.request.request import GenerationRequest
from operators.generation.text.chat_template import Conversation
from operators.interface.errors import FieldError, PromptTooLongError

MAX_CONVERSATION_BYTES = 256 * 2**20


def check_size(*parts: object) -> int:
    """Refuse what would take long to validate or tokenize. Returns the bytes of its text."""
    size = whole = 0
    for part in parts:  # One by one, since a short body may refer to a huge item many times.
        text, with_images = sizes_of(part)
        if (whole := whole + with_images) > MAX_CONVERSATION_BYTES:
            raise FieldError(
                "input",
                f"takes at least {whole} bytes with the images of earlier responses, and the limit "
                f"is {MAX_CONVERSATION_BYTES}; send smaller images, or start a new conversation",
            )
        if (size := size + text) > MAX_PROMPT_BYTES:
            raise FieldError(
                "input",
                f"takes at least {size} bytes with its instructions, tools and earlier responses, "
                f"and the limit is {MAX_PROMPT_BYTES}; shorten it, or start a new conversation",
            )
    note_size(whole)
    return size


def generation_request(body: ResponseBody, items: Sequence[Json], window: int) -> GenerationRequest:
    options = body.options(body.output_limit, body.top_logprobs if body.wants_logprobs else None)
    if body.text.format.type != "text":
        if body.response_format:
            raise FieldError("response_format", "repeats text.format; give only that")
        described = body.text.format.model_dump(by_alias=True, exclude_none=True)
        kind = described.pop("type")
        options.response_format = {"type": kind} | (
            {kind: described} if kind == "json_schema" else {}
        )
    tools = Toolset(body.tools, items)
    return chat_request(
        chat_messages(body.instructions, items),
        options,
        defaults=DEFAULTS.model_copy(update={"max_new_tokens": window}),
        tools=tools.functions(),
        tool_choice=tools.choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning_effort=body.reasoning.effort or body.reasoning_effort,
        template_kwargs=body.template_kwargs(),
    )


async def count_tokens(
    body: ResponseBody, items: Sequence[Json], endpoint: GenerationEndpoint
) -> int:
    request = await off_loop_if_large(generation_request, body, items, endpoint.window)
    [conversation] = request.prompts
    assert isinstance(conversation, Conversation)
    return len(await endpoint.encode(conversation))


async def truncated(
    body: ResponseBody, items: list[Json], endpoint: GenerationEndpoint
) -> list[Json]:
    """Without as many of the oldest turns as leaves room for a reply. System messages stay."""
    window = endpoint.window
    room = window - min(body.output_limit or window // 4, window // 2)
    if await count_tokens(body, items, endpoint) <= room:
        return items

    def from_turn(start: int) -> list[Json]:
        kept = [item for item in items[:start] if item.get("role") in ("system", "developer")]
        return kept + items[start:]

    starts = [index for index, item in enumerate(items) if item.get("role") == "user"] or [0]
    while len(starts) > 1:  # A binary search for the first that fits, or else the last.
        half = len(starts) // 2
        fits = await count_tokens(body, from_turn(starts[half - 1]), endpoint) <= room
        starts = starts[:half] if fits else starts[half:]
    return from_turn(starts[0])


def in_own_terms(error: FieldError, body: ResponseBody) -> FieldError:
    """The request layer names the fields of chat completions."""
    names = {"messages": "input", "max_new_tokens": "max_output_tokens"}
    if not body.response_format:
        names["response_format"] = "text.format"
    problem = error.problem
    if isinstance(error, PromptTooLongError) and body.truncation == "disabled":
        problem = f"{problem.rstrip('.')}. `truncation: auto` drops the oldest turns."
    return error.renamed(names.get(error.field, error.field), problem)
