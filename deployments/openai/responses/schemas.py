"""The request body of the Responses API. items.py reads its `input`."""

from typing import Annotated, Any, Literal

from pydantic import Field

from deployments.http.bodies import Body
from deployments.http.openapi import with_example
from deployments.openai.responses.tools import Tools
from deployments.openai.schemas import Effort, GenerationBody, TemplateFields
from operators.generation.options import Count
from operators.interface.validation import JsonObject

Metadata = dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]]


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    json_schema: JsonObject | None = Field(None, alias="schema")
    strict: bool | None = None


class TextConfig(Body):
    format: TextFormat = TextFormat(type="text")
    verbosity: Literal["low", "medium", "high"] = Field(
        "medium", description="A hint, for which no model here has a setting."
    )


class ReasoningConfig(Body):
    effort: Effort | None = None


class ResponseBody(GenerationBody, TemplateFields):
    model_config = with_example(input="What is a loom?", max_output_tokens=20)
    unsupported = {
        "background": (False,),
        "context_management": ([],),
        "conversation": (),
        "moderation": (),
        "prompt": (),
        "request_id": (),
        "return_token_ids": (False,),
        "return_tokens_as_token_ids": (False,),
    }

    input: Any = Field([], description="A string, or a list of items.")
    instructions: str | None = Field(None, description="A system message, for this response only.")
    previous_response_id: str | None = Field(None, description="A stored response to go on from.")
    store: bool = True
    metadata: Metadata = Field({}, max_length=16)
    max_output_tokens: Count | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    reasoning_effort: Effort | None = Field(None, description="Chat's name for `reasoning.effort`.")
    tools: Tools = []
    tool_choice: Any = Field("auto", description='"auto", "none", "required" or some functions.')
    parallel_tool_calls: bool = True
    include: list[str] = []
    top_logprobs: int = Field(0, ge=0, le=20)
    n: Literal[1] = 1

    @property
    def output_limit(self) -> int | None:
        return self.max_tokens if self.max_output_tokens is None else self.max_output_tokens

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in self.include
