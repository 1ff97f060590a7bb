"""Anthropic's request bodies. Their class names share one OpenAPI document with other APIs'."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, field_validator

from deployments.http.bodies import Body
from deployments.http.openapi import with_example
from operators.generation.images.parts import image_part
from operators.generation.options import Count, SharedOptions, StopStrings
from operators.generation.request.chat import MAX_TOOLS
from operators.generation.text.formats.patterns import NAME
from operators.interface.validation import JsonObject

# The tools that Anthropic itself runs. A tool's type is one of these, and then a date.
_HOSTED_TOOLS = ("advisor_", "code_execution_", "tool_search_tool_", "web_fetch_", "web_search_")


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


class ImageBlock(Cacheable):
    type: Literal["image"]
    source: dict[str, Any] = Field(description="Its `type` is `base64`, and `data` has the file.")

    @field_validator("source")
    @classmethod
    def _is_data(cls, source: dict[str, Any]) -> dict[str, Any]:
        image_part({"source": source})
        return source


_TextsAndImages = list[Annotated[TextBlock | ImageBlock, Field(discriminator="type")]]


class PlainSource(Body):
    type: Literal["text"]
    data: str


class BlockSource(Body):
    type: Literal["content"]
    content: Annotated[
        _TextsAndImages, BeforeValidator(_as_blocks, json_schema_input_type=str | _TextsAndImages)
    ]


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


class ToolReferenceBlock(Cacheable):
    """A search for tools has found this one. The model is offered all tools from the start."""

    type: Literal["tool_reference"]
    tool_name: str


Readable = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock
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
    """Redacted thinking has no text."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""


class HostedBlock(Cacheable):
    """A hosted tool's call or result, from a part of the conversation that Anthropic answered."""

    model_config = ConfigDict(extra="allow")

    type: Literal[
        "advisor_tool_result",
        "bash_code_execution_tool_result",
        "code_execution_tool_result",
        "mcp_tool_result",
        "mcp_tool_use",
        "server_tool_use",
        "text_editor_code_execution_tool_result",
        "tool_search_tool_result",
        "web_fetch_tool_result",
        "web_search_tool_result",
    ]


Block = Readable | ToolResultBlock | ToolUseBlock | ThinkingBlock | HostedBlock
_Blocks = list[Annotated[Block, Field(discriminator="type")]]


class AnthropicMessage(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[_Blocks, BeforeValidator(_as_blocks, json_schema_input_type=str | _Blocks)]


class AnthropicTool(Cacheable):
    type: str = "custom"
    name: str = Field(pattern=f"^{NAME}$")
    description: str | None = None
    input_schema: JsonObject
    input_examples: list[JsonObject] = []
    strict: bool | None = None

    @classmethod
    def translate(cls, fields: dict[str, Any]) -> dict[str, Any]:
        is_hosted = str(fields.get("type")).startswith(_HOSTED_TOOLS)
        return fields | {"input_schema": {}} if is_hosted else fields

    @field_validator("type")
    @classmethod
    def _own_or_hosted(cls, kind: str) -> str:
        if kind != "custom" and not kind.startswith(_HOSTED_TOOLS):
            raise ValueError("Anthropic's built-in tools are not here; give one with input_schema")
        return kind

    @property
    def is_hosted(self) -> bool:
        """The server runs no tools, so the model is not offered such a one."""
        return self.type != "custom"


class AnthropicToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Count | None = None
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"

    @property
    def is_on(self) -> bool:
        """`between_tools` asks for no thinking ahead of the answer, and models here do no other."""
        return self.type in ("enabled", "adaptive")

    @property
    def is_shown(self) -> bool:
        """No model here writes updates or titles, which would stand in for its thinking."""
        return self.display == "summarized"


class OutputFormat(Body):
    type: Literal["json_schema"]
    json_schema: JsonObject = Field(alias="schema")


class OutputConfig(Body):
    effort: Literal["low", "medium", "high", "xhigh", "max"] = "high"
    format: OutputFormat | None = None


class CountBody(SharedOptions[None], Cacheable):
    model_config = with_example(messages=[{"role": "user", "content": "What is a loom?"}])
    unsupported = {
        "compaction": (),
        "container": (),
        "mcp_servers": ([],),
        "resumption": ({"type": "disabled"},),
        "thread": (),
    }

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
    model_config = with_example(
        messages=[{"role": "user", "content": "What is a loom?"}], max_tokens=20
    )

    max_tokens: Count
    stream: bool = False
