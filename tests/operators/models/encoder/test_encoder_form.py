"""The parts of the encoder's form that image towers use, against transformers."""

import numpy as np
import pytest
import torch
from transformers import Gemma4VisionConfig, Gemma4VisionModel

from operators.interface.errors import ModelLoadError
from operators.models.encoder.build import build_encoder
from operators.models.encoder.form import (
    Clamped,
    Dense,
    Embedding,
    Encoder,
    EncoderLayer,
    Merge,
    Norm,
    Norms,
)
from operators.models.encoder.runner import EncoderRunner
from operators.models.info import GRAPH_FILE
from operators.models.session import open_built_session
from operators.models.transformer import Attention, HeadNorm, Heads, Linear, Mlp, Rotary

RANDOM = np.random.default_rng(0)
CONNECTOR = RANDOM.standard_normal((24, 2 * 64), np.float32)
SEQUENCES = [
    {
        "patches": RANDOM.random((length, 12), np.float32),
        "embeddings": RANDOM.standard_normal((length, 64), np.float32),
        "row": RANDOM.integers(0, 9, length),
        "positions": RANDOM.integers(0, 9, (length, 2)),
    }
    for length in (40, 2, 300)
]


@pytest.fixture(scope="module")
def tower():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2, "head_dim": 24}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "position_embedding_size": 9}
    config = Gemma4VisionConfig(**sizes, **heads, patch_size=2, use_clipped_linears=True)
    model = Gemma4VisionModel(config).eval().requires_grad_(False)
    for name, tensor in model.state_dict().items():
        if name.endswith(("_min", "_max")):
            tensor.uniform_(1, 2).mul_(-1 if name.endswith("_min") else 1)
        else:
            tensor.normal_(0.5 if tensor.ndim == 1 else 0, 0.12)
    return model


def form_of(tower):
    order = np.arange(24).reshape(2, 2, 6).swapaxes(0, 1).flatten()

    def clamped(module, rows=slice(None)):
        bounds = [(float(module.input_min), float(module.input_max))]
        bounds += [(float(module.output_min), float(module.output_max))]
        return Clamped(module.linear.weight.numpy()[rows], None, *bounds)

    def norms(*modules):
        return Norms(*(Norm(1e-6, each.weight.numpy(), centred=False) for each in modules))

    def layer(index):
        block = tower.encoder.layers[index]
        own, mlp = block.self_attn, block.mlp
        rows = (24 * np.arange(4)[:, None] + order).flatten()
        gains = (norm.weight.numpy()[order] for norm in (own.q_norm, own.k_norm))
        attention = Attention(
            *(clamped(own.q_proj, rows), clamped(own.k_proj, rows[:48])),
            *(clamped(own.v_proj), clamped(own.o_proj), Heads(4, 2, 24), 1.0),
            HeadNorm(*gains, 1e-6, of_values=True),
            Rotary(np.tile(tower.encoder.rotary_emb.inv_freq.numpy(), 2)),
        )
        return EncoderLayer(
            attention,
            Mlp(*map(clamped, (mlp.gate_proj, mlp.up_proj, mlp.down_proj))),
            norms(block.input_layernorm, block.post_attention_layernorm),
            norms(block.pre_feedforward_layernorm, block.post_feedforward_layernorm),
        )

    return Encoder(
        *(layer, 2, 64, "gelu_tanh"),
        tables={"row": Embedding.of(tower.patch_embedder.position_embedding_table[0].numpy())},
        patches=Linear(tower.patch_embedder.input_proj.weight.numpy()),
        takes_embeddings=True,
        rotary_axes=[0] * 6 + [1] * 6,
        head=[Merge(2), Norm(1e-6), Dense(Linear(CONNECTOR), "relu")],
    )


def expected_rows(tower, sequence):
    given = {name: torch.tensor(array)[None] for name, array in sequence.items()}
    x = tower.patch_embedder.input_proj(given["patches"]) + given["embeddings"]
    x += tower.patch_embedder.position_embedding_table[0][given["row"]]
    x = tower.encoder(x, None, given["positions"]).last_hidden_state.reshape(-1, 128)
    return np.maximum(0, torch.nn.functional.layer_norm(x, [128], eps=1e-6).numpy() @ CONNECTOR.T)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("int8", 0.05)])
def test_a_tower_equals_transformers_with_the_same_bits_in_any_batch(
    tower, tmp_path, precision, tolerance
):
    build_encoder(form_of(tower), precision, tmp_path, SEQUENCES)
    together = EncoderRunner(open_built_session(tmp_path / GRAPH_FILE, 3)).run(SEQUENCES)
    alone = EncoderRunner(open_built_session(tmp_path / GRAPH_FILE, 1))
    for sequence, rows in zip(SEQUENCES, together, strict=True):
        expected = expected_rows(tower, sequence)
        assert np.linalg.norm(rows - expected) < tolerance * np.linalg.norm(expected)
        np.testing.assert_array_equal(alone.run([sequence])[0], rows)


def test_a_build_that_fails_its_check_gets_more_bits_or_is_refused(tower, tmp_path):
    plain = build_encoder(form_of(tower), "int8", tmp_path, SEQUENCES)
    assert not plain.promoted
    promoted = build_encoder(form_of(tower), "int8", tmp_path, SEQUENCES, plain.error / 2)
    assert promoted.promoted
    assert promoted.error <= plain.error / 2
    with pytest.raises(ModelLoadError, match="Set precision to 'float32'"):
        build_encoder(form_of(tower), "int8", tmp_path, SEQUENCES, limit=1e-15)
