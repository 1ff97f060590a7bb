"""Trainers save a tokenizer beside an adapter, often with another chat template or end token."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from operators.generation.text.tokenizer import open_tokenizer
from operators.models.info import OWN_ADAPTER, PreparedModel
from operators.models.source import optional_json
from operators.models.tokenizer import saved_templates

logger = logging.getLogger("tokenloom")


def with_adapter_tokenizers(model: PreparedModel, folders: Mapping[str, Path]) -> PreparedModel:
    """An endpoint has one tokenizer, so only an adapter that is the model can change it."""
    if not folders:
        return model
    tokenizer, default = (
        open_tokenizer(model),
        saved_templates(model.tokenizer_folder).get("default"),
    )
    for name in sorted(folders):  # The model's own comes first.
        template, end = _template_and_end(folders[name])
        template = None if template == (model.chat_template or default) else template
        end_id = tokenizer.token_to_id(end) if end else None
        end_ids = [] if end_id is None or end_id in model.end_ids else [end_id]
        if name == OWN_ADAPTER:
            template = model.chat_template or template
            model = replace(model, chat_template=template, end_ids=[*model.end_ids, *end_ids])
        elif template or end_ids:
            logger.warning(
                "The adapter %r was saved with another %s than its endpoint uses. To use its own, "
                "give it as the model of another endpoint.",
                *(name, "chat template" if template else f"end token ({end})"),
            )
    return model


def _template_and_end(folder: Path) -> tuple[str | None, str | None]:
    config = optional_json(folder / "tokenizer_config.json")
    # Earlier releases of transformers wrote the templates here too, and a token as an object.
    template, end = config.get("chat_template"), config.get("eos_token")
    if isinstance(template, list):
        template = {named["name"]: named["template"] for named in template}.get("default")
    end = end.get("content") if isinstance(end, dict) else end
    return saved_templates(folder).get("default", template), end
