"""Hybrid and windowed families at 8,000 tokens, with the traits of trained weights."""

import numpy as np
import pytest

from benchmarks.common import HELD_OUT
from operators.models.quality import log_softmax, mean_kl
from tests.operators.models.test_families import load, save_variant
from tests.support import traits
from tests.support.models import byte_level_tokenizer, load_reference, reference_logits

TOKENIZER = byte_level_tokenizer()
TOKENIZER.add_bos_token = True
TEXT = HELD_OUT.read_text(encoding="utf-8")
IDS = TOKENIZER.encode(TEXT + TEXT.upper() + TEXT[::-1])[:8000]
SIZES = {"hidden_size": 128, "max_position_embeddings": 8192, "tie_word_embeddings": False}
TRAITS = traits.sharp_logits, traits.residual_outliers, traits.massive_first_token
TRAITS += (traits.outliers_before_the_output,)
# These two would otherwise flatten their logits.
CHANGES = {
    "granitemoehybrid-mamba": {"logits_scaling": 0.8},
    "gemma4_text": {"final_logit_softcapping": 30.0},
}


@pytest.mark.parametrize("variant", ["qwen3_5_text", "gpt_oss", "lfm2_moe", "ministral3", *CHANGES])
def test_the_errors_of_int8_do_not_grow_with_the_context(tmp_path, variant):
    options = SIZES | CHANGES.get(variant, {})
    save_variant(tmp_path, variant, tokenizer=TOKENIZER, initializer_range=0.08, **options)
    traits.plant(tmp_path, *TRAITS)
    exact, quantized = (load(tmp_path, each).in_chunks(IDS, 512) for each in ("float32", "int8"))

    assert len(exact) == 8000
    assert np.exp(log_softmax(exact).max(axis=1)).mean() > 0.15  # A flat model hides errors.
    assert mean_kl(reference_logits(load_reference(tmp_path), IDS[:1500]), exact[:1500]) < 1e-6
    early, late = (mean_kl(exact[at], quantized[at]) for at in np.s_[:1000, -1000:])
    assert max(early, late) < 0.012
    assert late < 3 * early
