"""A real checkpoint that recites a script, for tests that go through a whole server."""

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from tests.support.models import BOS, EOS, byte_level_tokenizer

# It has a chat template in the Hermes form. Its reply continues from the last message's last token.
TEMPLATE = (
    "{% if tools %}Call these inside <tool_call> tags: {{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<s>{{ m.role }} "
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    "{{ m.content }}{% endfor %}"
)


def save_parrot(folder, scripts):
    """`scripts` maps a cue to the pieces that follow it. Each is one token, used only once."""
    words = [word for cue, pieces in scripts.items() for word in (cue, *pieces)]
    assert len(set(words)) == len(words)
    tokenizer = byte_level_tokenizer(words)
    tokenizer.chat_template = TEMPLATE
    size = -(-len(tokenizer) // 32) * 32
    sizes = {"hidden_size": size, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=size, num_hidden_layers=1, bos_token_id=BOS, eos_token_id=EOS, **sizes
    )
    model = AutoModelForCausalLM.from_config(config)
    following = torch.full((size,), EOS)
    for cue, pieces in scripts.items():
        ids = torch.tensor(tokenizer.convert_tokens_to_ids([cue, *pieces]))
        following[ids[:-1]] = ids[1:]
    with torch.no_grad():  # The layer adds nothing, so each token alone decides the next.
        model.model.layers[0].self_attn.o_proj.weight.zero_()
        model.model.layers[0].mlp.down_proj.weight.zero_()
        model.model.embed_tokens.weight.copy_(torch.eye(size))
        model.lm_head.weight.copy_(3 * torch.eye(size)[following].T)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
