"""Decoders that read a text once and write nothing, as Qwen3-Embedding and Qwen3-Reranker do."""

import importlib
from dataclasses import replace
from typing import Any

from operators.interface.errors import ModelLoadError
from operators.models.encoder.families.text import JUDGE, Request, TextModel
from operators.models.encoder.form import Dense, Embedding, Encoder, EncoderLayer, Norm, Norms
from operators.models.transformer import Attention, Linear, Transformer
from operators.models.weights.checkpoint import Checkpoint

MODEL_TYPES = "llama", "mistral", "qwen2", "qwen3"


def read(config: Any, checkpoint: Checkpoint, request: Request) -> TextModel:
    if "embed_tokens.weight" in checkpoint:  # An embedder is usually saved without its head.
        checkpoint.add_prefix("model.")
    family = importlib.import_module(f"operators.models.families.{config.model_type}")
    model: Transformer = family.read(config, checkpoint)
    norm = Norm(model.norm_epsilon, centred=False)

    def layer(index: int) -> EncoderLayer:
        own = model.layer(index)
        assert isinstance(own.mixer, Attention)
        assert own.mlp
        return EncoderLayer(own.mixer, own.mlp, Norms(before=norm), Norms(before=norm))

    encoder = Encoder(
        layer,
        model.num_layers,
        model.hidden_size,
        model.activation,
        tables={"input_ids": Embedding(model.embedding, model.vocab_size)},
        final_norm=replace(norm, gain=checkpoint.tensor("model.norm.weight", model.hidden_size)),
        causal=True,
    )
    if request.head == JUDGE:  # The rows of the model's head have the final norm's gain in them.
        yes, no = (model.head(slice(n, n + 1)).weight for n in verdict_ids(request.tokenizer))
        encoder = replace(encoder, final_norm=norm, pooling="last", head=[Dense(Linear(yes - no))])
    return TextModel(encoder, rotates=True)


def verdict_ids(tokenizer: Any) -> list[int]:
    vocabulary = tokenizer.get_vocab()
    if missing := {"yes", "no", "<|im_start|>", "<|im_end|>"} - vocabulary.keys():
        raise ModelLoadError(
            f"the tokenizer has no token {min(missing)!r}, so the model cannot rerank as "
            "Qwen3-Reranker does; use a cross-encoder"
        )
    return [vocabulary["yes"], vocabulary["no"]]
