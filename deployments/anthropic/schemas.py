"""Anthropic's request bodies. Their class names share one OpenAPI document with other APIs'."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from deployments.http.bodies import Body
from operators.generation.options import Count, SharedOptions, StopStrings
from operators.generation.request.chat import MAX_TOOLS
from operators.generation.text.call_formats import NAME
from operators.validation import JsonObject


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Cacheable(Body):
    cache_control: dict[str, Any] | None = Field(None, description="Prefixes are always cached.")


class TextBlock(Cacheable):
    type: Literal["text"]
    text: str


Texts = Annotated[
    list[TextBlock], BeforeValidator(_as_blocks, json_schema_input_type=str | list[TextBlock])
]


class PlainSource(Body):
    type: Literal["text"]
    data: str


class BlockSource(Body):
    type: Literal["content"]
    content: Texts


class Citable(Cacheable):
    unsupported = {"citations": ({}, {"enabled": False})}

    title: str = ""


class DocumentBlock(Citable):
    type: Literal["document"]
    source: PlainSource | BlockSource = Field(discriminator="type")
    context: str = ""


class SearchResultBlock(Citable):
    type: Literal["search_result"]
    source: str
    content: Texts


Readable = TextBlock | DocumentBlock | SearchResultBlock
_Readables = list[Annotated[Readable, Field(discriminator="type")]]


class ToolResultBlock(Cacheable):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        _Readables, BeforeValidator(_as_blocks, json_schema_input_type=str | _Readables)
    ] = []
    is_error: bool = False


class ToolUseBlock(Cacheable):
    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject


class ThinkingBlock(Cacheable):
    """A signature is not checked, and redacted thinking has no text."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


Block = Readable | ToolResultBlock | ToolUseBlock | ThinkingBlock
_Blocks = list[Annotated[Block, Field(discriminator="type")]]


class AnthropicMessage(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[_Blocks, BeforeValidator(_as_blocks, json_schema_input_type=str | _Blocks)]


class AnthropicTool(Cacheable):
    type: Literal["custom"] = "custom"
    name: str = Field(pattern=f"^{NAME}$")
    description: str | None = None
    input_schema: JsonObject
    input_examples: list[JsonObject] = []
    strict: bool | None = None

    @field_validator("type", mode="before")
    @classmethod
    def _own_tools_only(cls, kind: Any) -> Any:
        if kind != "custom":
            raise ValueError("Anthropic's built-in tools are not here; give one with input_schema")
        return kind


class AnthropicToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormat(Body):
    type: Literal["json_schema"]
    json_schema: JsonObject = Field(alias="schema")


class OutputConfig(Body):
    effort: Literal["low", "medium", "high", "xhigh", "max"] = "high"
    format: OutputFormat | None = None


class CountBody(SharedOptions[None], Cacheable):
    unsupported = {"container": (), "mcp_servers": ([],)}

    model: str | None = Field(None, description="An endpoint's name, or its model string.")
    messages: list[AnthropicMessage] = Field(min_length=1)
    system: Texts = []
    tools: list[AnthropicTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: AnthropicToolChoice = AnthropicToolChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = Field(
        None, description="The older `output_config.format`."
    )
    stop_sequences: StopStrings | None = None
    chat_template_kwargs: JsonObject = Field({}, description="The template's variables.")

    @property
    def asks_for_caching(self) -> bool:
        blocks = (block for message in self.messages for block in message.content)
        return any(part.cache_control for part in (self, *self.system, *self.tools, *blocks))


class MessagesBody(CountBody):
    max_tokens: Count
    stream: bool = False
