"""OpenAI's custom tools, which take free text. The model sees a function of one string."""

import json
import re
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, model_validator

from deployments.http.bodies import Body
from deployments.openai.lark_patterns import pattern_of
from operators.generation.text.formats.patterns import NAME

_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
# The whole characters of a JSON string. One beyond U+FFFF may be written as two escapes.
_CHARACTERS = re.compile(
    r'(?:[^"\\]|\\[^u]|\\u(?!d[89a-f])\w{4}|\\ud[89ab]\w\w\\ud[c-f]\w\w)*', re.IGNORECASE
)


class InputFormat(Body):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None

    @classmethod
    def translate(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Chat completions nest the grammar's fields, and the Responses API does not."""
        nested = fields.get("grammar")
        return fields | dict(nested) if isinstance(nested, Mapping) else fields

    @model_validator(mode="after")
    def _is_whole(self) -> "InputFormat":
        if self.type == "grammar" and not (self.syntax and self.definition):
            raise ValueError("a grammar needs a syntax and a definition")
        return self

    def json_schema(self) -> dict[str, str]:
        if self.type == "text" or not self.definition:
            return {"type": "string"}
        if self.syntax == "regex":
            return {"type": "string", "pattern": f"^(?:{self.definition})$"}
        schema = {"type": "string", "description": f"Text in this grammar:\n{self.definition}"}
        pattern = pattern_of(self.definition)
        return schema if pattern is None else schema | {"pattern": f"^(?:{pattern})$"}


class CustomFunction(Body):
    name: str = Field(pattern=f"^{NAME}$")
    description: str | None = None
    format: InputFormat = InputFormat(type="text")

    def as_function(self) -> dict[str, Any]:
        properties = {"input": self.format.json_schema()}
        parameters = {"type": "object", "properties": properties, "required": ["input"]}
        return {"name": self.name, "description": self.description or "", "parameters": parameters}


def as_arguments(input: str) -> str:
    """The arguments of an earlier call, as the model wrote them."""
    return json.dumps({"input": input}, ensure_ascii=False)


class InputReader:
    """Takes a call's text out of its arguments, as their pieces arrive."""

    def __init__(self) -> None:
        self._held, self._is_open = "", False

    def read(self, arguments: str) -> str:
        self._held += arguments
        if not self._is_open:
            if not (opening := _OPENING.match(self._held)):
                return ""
            self._held, self._is_open = self._held[opening.end() :], True
        whole = _CHARACTERS.match(self._held)
        assert whole
        self._held = self._held[whole.end() :]
        return str(json.loads(f'"{whole[0]}"', strict=False))
