"""The fields that vLLM's and Ollama's users add to a request: renamed to ours, or refused."""

from collections.abc import Collection
from typing import Any

import orjson

from operators.interface.errors import FieldError, refuse_unsupported, unknown_name

# Each would change the reply, unless it has one of these values.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "bad_words": ([],),
    "chat_template": ("",),
    "ec_transfer_params": ({},),
    "guided_whitespace_pattern": (),
    "kv_transfer_params": ({},),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "repetition_detection": ({},),
    "return_prompt_text": (False,),
    "structural_tag": (),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    "watermarking": (False,),
    # Ollama's.
    "format": ("",),
    "images": ([],),
    "mirostat": (0,),
    "num_ctx": (),
    "num_predict": (-1,),
    "options": ({},),
    "raw": (False,),
    "repeat_penalty": (1,),
    "shift": (False,),
    "system": ("",),
    "template": ("",),
    "tfs_z": (1,),
    "think": (),
    "truncate": (False,),
    "typical_p": (1,),
}
_CONSTRAINTS = {"json": "json_schema", "regex": "regex", "choice": "choice", "grammar": "grammar"}
_UNSUPPORTED_IN_CONSTRAINT: dict[str, tuple[object, ...]] = {
    "disable_additional_properties": (False,),
    "structural_tag": (),
    "whitespace_pattern": (),
}
# These choose among vLLM's backends, or ask for what is always so.
_NO_EFFECT = ("backend", "disable_any_whitespace", "disable_fallback")


def in_our_terms(fields: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
    refuse_unsupported(fields, _UNSUPPORTED, known)
    given = [(f"guided_{kind}", kind, fields.get(f"guided_{kind}")) for kind in _CONSTRAINTS]
    for name in ("structured_outputs", "guided_decoding"):
        given += _nested(name, fields.get(name, {}), known)
    for name, kind, value in given:
        if value is not None:
            if (ours := _CONSTRAINTS[kind]) in fields:
                raise FieldError(name, f"is a second {ours}; give only one constraint")
            fields = fields | {ours: _schema(name, value) if kind == "json" else value}
    return fields


def _nested(name: str, given: Any, known: Collection[str]) -> list[tuple[str, str, Any]]:
    if not isinstance(given, dict):
        raise FieldError(name, 'must be an object, such as {"choice": ["yes", "no"]}')
    keys = (*_CONSTRAINTS, "json_object", *_UNSUPPORTED_IN_CONSTRAINT, *_NO_EFFECT)
    for key, value in given.items():
        if key not in keys and value is not None and not key.startswith("_"):
            raise FieldError(name, unknown_name("key", key, keys))
    refuse_unsupported(given, _UNSUPPORTED_IN_CONSTRAINT, known)
    any_object = {"type": "object"} if given.get("json_object") else None
    constraints = [(f"{name}.{kind}", kind, given.get(kind)) for kind in _CONSTRAINTS]
    return [*constraints, (f"{name}.json_object", "json", any_object)]


def _schema(name: str, value: Any) -> Any:
    try:
        return orjson.loads(value) if isinstance(value, str) else value
    except orjson.JSONDecodeError as error:
        raise FieldError(name, f"must be a JSON schema, or one as JSON text: {error}") from None
