"""The request that every API translates its own body into."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from operators.generation.options import GenerationOptions
from operators.generation.text.chat_template import Conversation
from operators.generation.text.tokenizer import BareText


@dataclass(frozen=True)
class ToolChoice:
    names: Collection[str]  # The functions that may be called.
    required: bool = False
    parallel: bool = True


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    """Its API's schema has checked its values. `RequestValidator` checks it against the model."""

    prompts: Sequence[str | BareText | list[int] | Conversation]  # All of one kind.
    options: GenerationOptions  # The caller's, which beat the endpoint's generation_config.
    defaults: GenerationOptions | None = None  # The API's, which that config beats.
    use_endpoint_config: bool = True
    adapter: str | None = None  # Its name.
    sessions: Sequence[str] = ()  # For a chat turn: one for each prompt.
    tool_choice: ToolChoice | None = None  # Without one, a tool call stays text.
    score_prompt: bool = False
    truncate_prompt: bool = False
    echo_prompt: bool = False  # The reply will hold the prompts' tokens.
    interleave: bool = True  # If false, each sequence's events wait for the previous one's end.
    callback: Callable[[int], object] | None = None
