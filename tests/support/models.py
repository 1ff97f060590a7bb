"""Tiny random checkpoints, and transformers on PyTorch as the reference."""

import copy

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPECIALS = ["<unk>", "<s>", "</s>"]
BOS, EOS = 1, 2
VOCAB_SIZE = 288  # A little more than the tokenizers have, as in many real models.
_TOWER = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
_PATCHES = {"image_size": 4, "patch_size": 2}
_QWEN_TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
_QWEN_IMAGES = {"vision_config": _QWEN_TOWER | {"out_hidden_size": 64, "patch_size": 2}}
_GEMMA_TOWER = _TOWER | {"num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 4}
_IMAGE_OPTIONS = {
    "gemma3": {"vision_config": _TOWER | _PATCHES, "mm_tokens_per_image": 4},
    "gemma4": {"vision_config": _GEMMA_TOWER},
    "gemma4_unified": {"vision_config": {"mm_embed_dim": 8, "output_proj_dims": 8}},
    "idefics3": {"vision_config": _TOWER | _PATCHES},
    "mistral3": {"vision_config": _TOWER | _PATCHES | {"model_type": "pixtral", "head_dim": 8}},
    "qwen3_5": _QWEN_IMAGES,
    "qwen3_5_moe": _QWEN_IMAGES,
}


def _wrap(tokenizer):
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, unk_token="<unk>", bos_token="<s>", eos_token="</s>"
    )


def byte_level_tokenizer(words=()):
    """One token for each byte, and for each of `words`. It adds no BOS."""
    pieces = [*SPECIALS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(list(words))
    return _wrap(tokenizer)


def sentencepiece_tokenizer():
    """As Llama 2's: a mark for spaces, byte tokens for all else, and a BOS."""
    pieces = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "w", "▁a"]
    vocabulary = {piece: n for n, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    return _wrap(tokenizer)


def save_tiny_model(
    folder,
    model_type="llama",
    /,
    *,
    tokenizer=None,
    dtype=torch.float32,
    shard="1GB",
    towers=None,
    **options,
):
    """In a model with towers, `options` are the text model's, and `towers` has all others."""
    sizes = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "initializer_range": 0.1,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    options = copy.deepcopy(sizes | options)  # transformers edits nested options in place.
    if model_type in _IMAGE_OPTIONS:
        outer = {"text_config": options, "initializer_range": options["initializer_range"]}
        options = outer | copy.deepcopy(towers or _IMAGE_OPTIONS[model_type])
    torch.manual_seed(0)
    model = _auto_class(model_type).from_config(AutoConfig.for_model(model_type, **options))
    with torch.no_grad():
        # Norm weights start at one and biases at zero, which would hide a graph that omits them.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter) * 0.2)
        _give_trained_values(model)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    (tokenizer or byte_level_tokenizer()).save_pretrained(folder)
    return folder


def _give_trained_values(model):
    """For the tensors whose first values are unlike those of any trained model."""
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):  # With dt_bias, the decays go from almost 1 to almost 0.
            tensor.copy_(torch.linspace(-6, 3, len(tensor)))
        elif name.endswith("dt_bias"):
            tensor.copy_(torch.linspace(-4, 2, len(tensor)))
        elif name.endswith("layer_scalar"):
            tensor.uniform_(0.3, 0.9)
        elif name.endswith(("expert_bias", "_proj_bias")):
            tensor.normal_(0, 0.1)
        elif name.endswith(("put_min", "put_max")):  # These bounds cut some of the values.
            tensor.uniform_(1.5, 2.5).mul_(1 if name.endswith("max") else -1)
        elif name.endswith(("position_embedding_table", "std_bias")):
            tensor.normal_(0, 0.5)
        elif name.endswith("std_scale"):
            tensor.uniform_(0.5, 2)
        elif name.endswith("sinks"):
            tensor.normal_(1, 2)
        elif name.endswith("k_norm.weight") and "gemma4" in model.config.model_type:
            tensor *= len(tensor) ** -0.5  # Its attention has no other scale.


def _auto_class(model_type):
    return AutoModelForImageTextToText if model_type in _IMAGE_OPTIONS else AutoModelForCausalLM


def load_reference(model):
    model_type = AutoConfig.from_pretrained(model).model_type
    return _auto_class(model_type).from_pretrained(model, dtype=torch.float32).eval()


def reference_logits(reference, ids):
    with torch.no_grad():
        return reference(torch.tensor([ids])).logits[0].numpy()


def reference_greedy(reference, ids, count, **options):
    """`count` new tokens, going on past any end id."""
    prompt = torch.tensor([ids])
    output = reference.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=None,
        pad_token_id=0,
        **options,
    )
    return output[0, len(ids) :].tolist()
