"""The ONNX graph of a transformer. One graph serves prefill and decode.

Inputs, with the tokens of all sequences packed one after another:
    input_ids, positions  [tokens]
    starts                [sequences + 1]  where each sequence's tokens start
    past                  [sequences]      how many tokens each has in its pages
    logit_rows            [wanted]         which tokens need logits
    logit_starts, logit_past               as starts and past, if only those tokens were new
    is_long               []               whether to use longrope's long factors; only with those
A model that reads images has more:
    image_rows            [embedded, 1]    the tokens that take a tower's embeddings
    image_embeddings      [embedded, hidden]
    rotary_positions      [tokens, 3]      only with M-RoPE
    last_visible          [tokens]         only if an image's tokens see each other
Each group g of layers in the KV cache has its own:
    blocks_g              [blocks, layers, ...] bytes, which the graph writes to
    page_table_g          [sequences, n]   for attention
    state_before_g        [sequences]      for recurrent layers: the block that each goes on from
    state_after_g         [tokens]         for recurrent layers: where each token's state goes
The output is `logits`, [wanted, vocabulary].
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from operators.models.build.attention import AttentionWriter
from operators.models.build.cache_groups import CacheGroups
from operators.models.build.calibration import Calibration
from operators.models.build.experts import ExpertWriter
from operators.models.build.layers import LayerWriter
from operators.models.build.matrices import MatrixWriter
from operators.models.build.plan import Plan
from operators.models.build.probe import Probe
from operators.models.build.recurrent import RecurrentWriter
from operators.models.build.rows import RowWriter
from operators.models.build.vocabulary import VocabularyWriter
from operators.models.build.writer import GraphWriter
from operators.models.info import GRAPH_FILE, WEIGHTS_FILE, BuiltGraph
from operators.models.transformer import Floats, Transformer

_LOGIT_INPUTS = "logit_rows", "logit_starts", "logit_past"


def write_graph(
    model: Transformer,
    plan: Plan,
    calibration: Calibration | None,
    probe: Probe | None,
    folder: Path,
    after_layer: Callable[[], object],
) -> tuple[BuiltGraph, Floats | None]:
    """With a calibration, it also returns the float32 logits of the check text."""
    with (folder / WEIGHTS_FILE).open("wb") as weights:
        graph = GraphWriter(weights)
        for name in ("input_ids", "positions", "starts", "past", *_LOGIT_INPUTS):
            graph.input(name, np.int32, 1)
        groups = CacheGroups(graph)
        matrices = MatrixWriter(graph, model, plan, calibration, probe)
        attention = AttentionWriter(graph, groups, model, plan, calibration, probe)
        recurrent = RecurrentWriter(graph, groups, probe or calibration)
        experts = ExpertWriter(graph, model, plan, calibration, probe)
        rows = RowWriter(graph, model.norm_epsilon, probe)
        layers = LayerWriter(model, matrices, attention, recurrent, experts, rows)
        vocabulary = VocabularyWriter(graph, model, plan, calibration, probe)
        logits = vocabulary.finish(layers.layers(vocabulary.embedded(), after_layer))
        graph.op("Identity", logits.name, output=graph.output("logits", np.float32))
        fingerprint = graph.save(folder / GRAPH_FILE)
    facts = BuiltGraph(
        form=plan.precision,
        fingerprint=fingerprint,
        vocab_size=model.vocab_size,
        max_positions=model.max_positions,
        cache_groups=groups.groups,
        long_positions=model.long_positions,
        promoted=plan.promoted,
        has_experts=graph.has_operator("Experts"),
        images=model.images,
    )
    return facts, logits.samples
