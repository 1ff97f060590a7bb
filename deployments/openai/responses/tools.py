"""The tools of the Responses API, as the flat list of functions that a model is offered."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, ConfigDict, Discriminator, Field, Tag

from deployments.http.bodies import Body
from deployments.openai.chat_messages import Function
from deployments.openai.custom_tools import CustomFunction
from deployments.openai.reply import Json
from operators.generation.request.chat import MAX_TOOLS
from operators.generation.text.formats.patterns import NAME
from operators.interface.errors import FieldError
from operators.interface.validation import parse

_OWN_TYPES = ("function", "custom", "namespace")


class FunctionTool(Function):
    type: Literal["function"]


class CustomTool(CustomFunction):
    type: Literal["custom"]


class NamespaceTool(Body):
    type: Literal["namespace"]
    name: str = Field(pattern=f"^{NAME}$")
    description: str = ""
    tools: list[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]] = Field(
        max_length=MAX_TOOLS
    )


class HostedTool(Body):
    """One that OpenAI runs or defines, such as `web_search`. The model is not offered it."""

    model_config = ConfigDict(extra="allow")

    type: str

    @classmethod
    def translate(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """An MCP server's credentials must be neither echoed nor stored with the response."""
        return {k: v for k, v in fields.items() if k not in ("authorization", "headers")}


def _without_mistaken_functions(tools: Any) -> Any:
    """Such a one would pass for a hosted tool, and be left out without a word."""
    for tool in tools if isinstance(tools, list) else ():
        fields = tool if isinstance(tool, dict) else {}
        if "function" in fields or ("name" in fields and _kind(tool) == "hosted"):
            form = '{"type": "function", "name": ..., "parameters": {...}}'
            raise ValueError(f"each function must have the form {form}")
    return tools


def _kind(tool: Any) -> str:
    kind = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    return str(kind) if kind in _OWN_TYPES else "hosted"


Tools = Annotated[
    list[
        Annotated[
            Annotated[FunctionTool, Tag("function")]
            | Annotated[CustomTool, Tag("custom")]
            | Annotated[NamespaceTool, Tag("namespace")]
            | Annotated[HostedTool, Tag("hosted")],
            Discriminator(_kind),
        ]
    ],
    Field(max_length=MAX_TOOLS),
    BeforeValidator(_without_mistaken_functions),
]


class _AddedTools(Body):
    tools: Tools


class _Offered(NamedTuple):
    tool: FunctionTool | CustomTool
    namespace: str | None = None
    introduction: str = ""  # The namespace's description, which only its first tool carries.


def full_name(name: str, namespace: str | None) -> str:
    """The name by which the model knows a tool."""
    return f"{namespace}.{name}" if namespace else name


class Toolset:
    def __init__(self, tools: Tools, items: Sequence[Json]) -> None:
        """Some items of a conversation add tools, and a later one replaces an earlier."""
        self._offered = dict(own := list(_flattened(tools)))
        if len(self._offered) < len(own):
            raise FieldError("tools", "two tools have the same name; give each its own")
        self._has_hosted = any(isinstance(tool, HostedTool) for tool in tools)
        for item in items:
            if item["type"] in ("additional_tools", "tool_search_output"):
                self._offered.update(_flattened(parse(_AddedTools, item).tools))
        if (count := len(self._offered)) > MAX_TOOLS:
            limit = f"the limit is {MAX_TOOLS}; give fewer"
            raise FieldError("tools", f"there are {count} with those of namespaces, and {limit}")

    def functions(self) -> list[Json]:
        functions = []
        for name, (tool, _, introduction) in self._offered.items():
            function = tool.as_function() | {"name": name}
            if introduction:
                function["description"] = f"{introduction}\n{tool.description or ''}".rstrip()
            functions.append({"type": "function", "function": function})
        return functions

    def call_of(self, name: str) -> Json:
        """The fields of the item for a call that the model makes under this name."""
        tool, namespace, _ = self._offered[name]
        kind = "custom_tool_call" if tool.type == "custom" else "function_call"
        return {"type": kind, "name": tool.name} | ({"namespace": namespace} if namespace else {})

    def choice(self, given: Any) -> Any:
        """A `tool_choice` in the form of chat completions."""
        match given:
            case "required" if self._has_hosted and not self._offered:
                raise _needs_hosted_tool()
            case "auto" | "none" | "required":
                return given
            case {"type": "allowed_tools", "tools": list(tools)}:
                mode = given.get("mode", "auto")
                chosen = [function for tool in tools for function in self._functions_in(tool)]
                if tools and not chosen and mode == "required":
                    raise _needs_hosted_tool()
                return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": chosen}}
        if not (chosen := self._functions_in(given)):
            raise _needs_hosted_tool()
        allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": chosen}}
        return chosen[0] if len(chosen) == 1 else allowed

    def _functions_in(self, chosen: Any) -> list[Json]:
        """The functions that one entry of a `tool_choice` means. A hosted tool means none."""
        match chosen:
            case {"type": "function" | "custom", "name": str(name)}:
                names = [full_name(name, chosen.get("namespace"))]
                if names[0] not in self._offered:  # The API lets a choice leave the namespace out.
                    names = [n for n, o in self._offered.items() if o.tool.name == name] or names
            case {"type": "namespace", "name": str(name)}:
                names = [n for n, o in self._offered.items() if o.namespace == name] or [name]
            case {"type": str(kind)} if kind not in (*_OWN_TYPES, "allowed_tools"):
                names = []
            case _:
                raise FieldError(
                    "tool_choice",
                    'must be "auto", "none", "required", {"type": "function", "name": ...}, or '
                    '{"type": "allowed_tools", "mode": ..., "tools": [...]} with a list of those',
                )
        return [{"type": "function", "function": {"name": name}} for name in names]


def _flattened(tools: Tools) -> Iterator[tuple[str, _Offered]]:
    for tool in tools:
        if isinstance(tool, NamespaceTool):
            for index, member in enumerate(tool.tools):
                offered = _Offered(member, tool.name, "" if index else tool.description)
                yield full_name(member.name, tool.name), offered
        elif not isinstance(tool, HostedTool):
            yield tool.name, _Offered(tool)


def _needs_hosted_tool() -> FieldError:
    return FieldError(
        "tool_choice", 'needs a hosted tool, and the server runs none; use "auto", or a function'
    )
