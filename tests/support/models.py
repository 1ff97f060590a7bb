"""Tiny random checkpoints, and transformers on PyTorch as the reference."""

import copy

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPECIALS = ["<unk>", "<s>", "</s>"]
BOS, EOS = 1, 2
VOCAB_SIZE = 288  # A little more than the tokenizers have, as in many real models.
_IMAGE_OPTIONS = {
    "vision_config": {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 4,
        "patch_size": 2,
    },
    "mm_tokens_per_image": 4,
    "initializer_range": 0.1,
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
    folder, model_type="llama", *, tokenizer=None, dtype=torch.float32, shard="1GB", **options
):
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
    if model_type == "gemma3":
        options = {"text_config": options} | _IMAGE_OPTIONS
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **options))
    with torch.no_grad():
        # Norm weights start at one and biases at zero, which would hide a graph that omits them.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter) * 0.2)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    (tokenizer or byte_level_tokenizer()).save_pretrained(folder)
    return folder


def load_reference(model):
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()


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
