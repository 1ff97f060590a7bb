"""What a chat of any API holds that its model cannot read: audio, files, and for some images.

A client sends its whole history with every turn, so to refuse one there would end the chat for
good. A note takes its place. Only the newest user message is refused, which the user can mend.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from starlette.requests import Request

from deployments.endpoints.admission import check_body
from deployments.http.bodies import FindModel, admit_and_parse
from deployments.http.responses import read_json
from operators.generation.images.parts import AN_IMAGE, IMAGE_TYPES, note
from operators.interface.errors import FieldError
from operators.interface.validation import ModelT
from operators.models.info import READS_ONLY_TEXT

_AUDIO, _VIDEO, _FILE = "a recording", "a video", "a file"
# What a part of a message holds, by the part's type.
_PARTS = {
    **dict.fromkeys(IMAGE_TYPES, AN_IMAGE),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), _AUDIO),
    **dict.fromkeys(("video", "video_url", "input_video"), _VIDEO),
    **dict.fromkeys(("file", "input_file", "container_upload"), _FILE),
}


async def read_chat(request: Request, schema: type[ModelT], find: FindModel) -> ModelT:
    """Media go first, so that they do not count towards the limit on a prompt's size."""
    replace_media(fields := await read_json(request), find)
    check_body(fields)
    return await admit_and_parse(schema, fields, find)


def replace_media(body: Any, find: FindModel) -> None:
    """Changes an unchecked body in place. Whatever is malformed is left for validation."""

    @cache
    def why_no_images() -> str | None:
        model = body.get("model")
        return find(model if isinstance(model, str) else None)[1].why_no_images()

    for name in ("messages", "input"):
        if isinstance(body, dict) and isinstance(items := body.get(name), list):
            messages = {index: item for index, item in enumerate(items) if isinstance(item, dict)}
            users = (index for index in reversed(messages) if messages[index].get("role") == "user")
            newest = next(users, None)
            for index, message in messages.items():
                if (found := _replace_in_message(message, why_no_images)) and index == newest:
                    problem = f"holds {found[0]}, and {_reason(found[0], why_no_images())}"
                    raise FieldError(f"{name}.{index}.content", f"{problem}; leave it out")


def _reason(kind: str, why_no_images: str | None) -> str:
    if not why_no_images:
        return f"{READS_ONLY_TEXT} and images"
    return why_no_images if kind == AN_IMAGE else READS_ONLY_TEXT


def _replace_in_message(message: dict[str, Any], is_blind: Callable[[], object]) -> list[str]:
    """Returns what it replaced, apart from what a tool has returned."""
    if "output" in message:
        output = message["output"]
        message["output"] = [output] if isinstance(output, dict) else output
        _replace_in_parts(message["output"], is_blind)
    if message.get("type") == "image_generation_call":
        message["result"] = note(AN_IMAGE)
    if beside := _take_parts_beside_content(message):
        content = message.get("content") or []
        parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
        message["content"] = parts + beside
    return _replace_in_parts(message.get("content"), is_blind)


def _take_parts_beside_content(message: dict[str, Any]) -> list[dict[str, Any]]:
    """`images` is Ollama's field, and `audio` is OpenAI's."""
    given = message.pop("images", None) or []
    images = given if isinstance(given, list) else [given]
    parts = [{"type": "image", "base64": image} for image in images]
    return [*parts, {"type": "audio"}] if message.pop("audio", None) else parts


def _replace_in_parts(parts: Any, is_blind: Callable[[], object]) -> list[str]:
    found: list[str] = []
    for index, part in enumerate(parts if isinstance(parts, list) else ()):
        if not (isinstance(part, dict) and isinstance(part_type := part.get("type"), str)):
            continue
        kind = _PARTS.get(part_type)
        if part_type == "tool_result":
            _replace_in_parts(part.get("content"), is_blind)
        elif part_type == "document" and isinstance(source := part.get("source"), dict):
            found += _replace_in_parts(source.get("content"), is_blind)
            kind = _FILE if source.get("type") in ("base64", "url", "file") else None
        if kind and (kind != AN_IMAGE or is_blind()):
            text = note(kind, reads_images=not is_blind())
            cache_control = part.get("cache_control")
            parts[index] = {"type": "text", "text": text, "cache_control": cache_control}
            found.append(kind)
    return found
