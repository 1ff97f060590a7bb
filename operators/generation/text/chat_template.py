"""Chat messages to token ids, such that only the template can write a control token."""

import inspect
import json
import re
import secrets
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from operators.generation.text.control_tokens import control_tokens
from operators.generation.text.formats.samples import TOOLS
from operators.generation.text.template_fit import (
    Offer,
    TemplateTraits,
    ToolChoice,
    template_message,
    template_tool,
)
from operators.generation.text.template_images import ImageSyntax
from operators.generation.text.whole_prompt import WholePrompt
from operators.interface.errors import FieldError
from operators.models.tokenizer import load_chat_renderer, saved_templates

# The arguments of transformers' `apply_chat_template` that a caller may give beside variables.
_SWITCHES = ("add_generation_prompt", "continue_final_message", "add_special_tokens")
_ARGUMENTS = {"documents", *_SWITCHES}


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[dict[str, Any]]
    tools: Sequence[dict[str, Any]] | None = None
    # The template's variables, and any of `_ARGUMENTS`.
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    adapter: str | None = field(default=None, kw_only=True)  # It may have its own template.


@dataclass(frozen=True)
class Chat(Conversation):
    """A conversation in OpenAI's shape and not in the template's own, whose reply is parsed."""

    tool_choice: ToolChoice | None = None
    reasoning_effort: str | None = None


class ChatEncoder:
    def __init__(
        self, tokenizer: Tokenizer, folder: Path, template: str | None, image_id: int | None = None
    ) -> None:
        """`image_id` is the placeholder of a model that reads images."""
        self._tokenizer, self._folder, self._template = tokenizer, folder, template
        self._controls = control_tokens(
            tokenizer, [template] if template else saved_templates(folder).values()
        )
        self._image_token = None if image_id is None else tokenizer.id_to_token(image_id)
        added = tokenizer.get_added_tokens_decoder()
        self._controls |= {id: token for id, token in added.items() if id == image_id}
        self._id_of = {token.content: id for id, token in self._controls.items()}
        spellings = sorted(self._id_of, key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        # Marks that no caller can guess, and that a template passes through unchanged.
        self._mark = secrets.token_hex(12)
        self._lock = threading.Lock()
        self._templated: Any = None
        self._traits: dict[bool, TemplateTraits] = {}

    def load_template(self) -> Any:
        """The first call imports transformers, so a server makes it at its start."""
        with self._lock:  # Two threads that import transformers at once trip over each other.
            if self._templated is None:
                self._templated = load_chat_renderer(self._folder, self._template)
        return self._templated

    def traits(self, *, with_tools: bool) -> TemplateTraits:
        if with_tools not in self._traits:
            try:
                source = self.load_template().get_chat_template(None, TOOLS if with_tools else None)
            except ValueError:  # It has templates but no default, which a rendering will report.
                source = ""
            traits = TemplateTraits.of(self._render, source, with_tools=with_tools)
            self._traits[with_tools] = traits
        return self._traits[with_tools]

    def encode(self, conversation: Conversation) -> list[int]:
        return self._tokenize(self._text(conversation), conversation)

    def encode_with_images(
        self, conversation: Conversation, images: int
    ) -> tuple[list[int], list[int]]:
        """For messages `with_image_marks`. Also gives the number of each placeholder's image."""
        text, order = self._image_syntax.finished(self._text(conversation), images)
        return self._tokenize(text, conversation), order

    def _text(self, conversation: Conversation) -> str:
        messages, tools, choice = conversation.messages, conversation.tools, None
        variables = dict(conversation.template_kwargs)
        if isinstance(conversation, Chat):
            choice = conversation.tool_choice
            messages = list(map(template_message, messages))
            tools = list(map(template_tool, tools)) if tools else None
            if effort := conversation.reasoning_effort:
                variables = self.traits(with_tools=bool(tools)).efforts[effort] | variables
        # The history is fitted only after this, since fitting may add real control tokens.
        messages, tools, variables = self._hide_controls((messages, tools, variables))
        self._check(variables, tools)
        return WholePrompt(
            messages,
            Offer(tools, choice),
            partial(self._render_fitted, last_given=messages[-1], variables=variables),
            partial(self.traits, with_tools=bool(tools)),
            is_chat=isinstance(conversation, Chat),
        ).text()

    def _tokenize(self, text: str, conversation: Conversation) -> list[int]:
        # The template writes its own BOS, so the tokenizer adds one only if it is asked to.
        specials = bool(conversation.template_kwargs.get("add_special_tokens"))
        if self._mark not in text:
            return _ids(self._tokenizer, text, specials)
        # Swap the two: the template's controls become marks, and the callers' their spelling.
        text = self._control.sub(lambda found: self._stand_in(self._id_of[found[0]]), text)
        hidden = re.compile(f"{self._mark}hidden([0-9]+)x")
        text = hidden.sub(lambda found: self._controls[int(found[1])].content, text)
        literal, real_id = self._literal_tokenizer
        return [real_id.get(token, token) for token in _ids(literal, text, specials)]

    def _check(self, variables: dict[str, Any], tools: Any) -> None:
        templated = self.load_template()
        if not templated.chat_template:
            raise FieldError(
                "messages", "this model has no chat template; send a prompt, or set chat_template"
            )
        _check_variables(variables, templated, tools)

    def _render_fitted(
        self, messages: Any, tools: Any, last_given: Any, variables: dict[str, Any]
    ) -> str:
        continues = variables.get("continue_final_message") and last_given["role"] == "assistant"
        if continues and not (messages and messages[-1]["role"] == "assistant"):
            # The reply to continue was empty and has been left out, so a new one begins.
            variables = variables | {"continue_final_message": False, "add_generation_prompt": True}
        return self._render(messages, tools, variables)

    def _render(self, messages: Any, tools: Any, variables: dict[str, Any]) -> str:
        inputs = {"add_generation_prompt": not variables.get("continue_final_message")}
        if self._needs_tool_inputs:
            return self._apply(messages, inputs | _tool_inputs(tools) | variables)
        return self._apply(messages, inputs | {"tools": tools} | variables)

    @cached_property
    def _needs_tool_inputs(self) -> bool:
        """True for a template that was written only for requests with tools."""

        def renders(inputs: dict[str, Any]) -> bool:
            try:
                self._apply([{"role": "user", "content": "Hello"}], inputs)
            except FieldError:
                return False
            return True

        return not renders({}) and renders(_tool_inputs(None))

    @cached_property
    def _image_syntax(self) -> ImageSyntax:
        assert self._image_token
        return ImageSyntax.of(partial(self._run_template, inputs={}), self._image_token)

    def _apply(self, messages: Any, inputs: dict[str, Any]) -> str:
        if self._image_token:
            messages = list(map(self._image_syntax.shaped, messages))
        return self._run_template(messages, inputs)

    def _run_template(self, messages: Any, inputs: dict[str, Any]) -> str:
        templated = self.load_template()
        try:
            return str(templated.apply_chat_template(messages, tokenize=False, **inputs))
        except Exception as error:  # A template is a program, and can fail in any way.
            raise FieldError(
                "messages", f"the model's chat template refused them: {error}"
            ) from None

    def _hide_controls(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._control.sub(lambda m: f"{self._mark}hidden{self._id_of[m[0]]}x", value)
        if isinstance(value, dict):
            return {self._hide_controls(k): self._hide_controls(v) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self._hide_controls(item) for item in value]
        return value

    def _stand_in(self, id: int) -> str:
        return f"{self._mark}control{id}x"

    @cached_property
    def _literal_tokenizer(self) -> tuple[Tokenizer, dict[int, int]]:
        """Reads control spellings as plain text, and has a stand-in for each control token."""
        saved = json.loads(self._tokenizer.to_str())
        for token in saved["added_tokens"]:
            token["special"] = token["id"] in self._controls
        literal = Tokenizer.from_str(json.dumps(saved))
        literal.encode_special_tokens = True
        literal.add_tokens(
            [
                AddedToken(self._stand_in(id), lstrip=t.lstrip, rstrip=t.rstrip, normalized=False)
                for id, t in self._controls.items()
            ]
        )
        return literal, {literal.token_to_id(self._stand_in(id)) or 0: id for id in self._controls}


def _tool_inputs(tools: Any) -> dict[str, Any]:
    """Hermes' templates fail without a list of tools, and FireFunction's without the other two."""
    functions = json.dumps(tools or [], ensure_ascii=False)
    return {"tools": tools or [], "functions": functions, "datetime": time.strftime("%b %d %Y")}


def _check_variables(variables: Mapping[str, Any], templated: Any, tools: Any) -> None:
    if not variables:
        return
    # Any other argument would steer transformers, and a template of the caller's would be run.
    taken = {"messages", "conversations", "self"}
    taken |= inspect.signature(templated.apply_chat_template).parameters.keys() - _ARGUMENTS
    for name in sorted(variables.keys() & taken):
        raise FieldError("chat_template_kwargs", f"{name!r} is not a variable; leave it out")
    for name in _SWITCHES:
        if not isinstance(variables.get(name, False), bool):
            raise FieldError("chat_template_kwargs", f"{name!r} must be true or false")
    if variables.get("continue_final_message") and variables.get("add_generation_prompt"):
        raise FieldError(
            "continue_final_message", "add_generation_prompt would begin a new one; leave that out"
        )
    if variables.get("documents") and "documents" not in templated.get_chat_template(None, tools):
        raise FieldError(
            "documents", "the model's chat template has no place for them; put them in a message"
        )


def _ids(tokenizer: Tokenizer, text: str, specials: bool) -> list[int]:
    return list(tokenizer.encode_batch_fast([text], add_special_tokens=specials)[0].ids)
