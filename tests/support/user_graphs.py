"""Checks that hold for a user's graph of any layout."""

import pickle

import numpy as np

from operators.models.onnx.decoders import load_decoder
from tests.support.models import load_reference, reference_greedy, reference_logits
from tokenloom import Pipeline

TEXTS = np.random.default_rng(0).integers(3, 259, (3, 24)).tolist()


def sent_to_another_process(value):
    """As Ray delivers it: arrays are read-only views of a buffer."""
    buffers = []
    data = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    return pickle.loads(data, buffers=[bytes(buffer) for buffer in buffers])


def check_logits(prepared, checkpoint, atol=2e-4):
    """Chunks, handed-off KV, ragged and changing batches and rewinds all match transformers."""
    reference = load_reference(checkpoint)
    expected = [reference_logits(reference, text) for text in TEXTS]
    model = load_decoder(sent_to_another_process(prepared).graph, threads=1)

    def extend(row, cache, stop):
        start = cache.length
        logits = model.extend(cache, TEXTS[row][start:stop], all_logits=True)
        np.testing.assert_allclose(logits, expected[row][start:stop], atol=atol)
        return cache

    def step(*rows):
        lengths = [caches[row].length for row in rows]
        tokens = [TEXTS[row][length] for row, length in zip(rows, lengths, strict=True)]
        logits = model.step([caches[row] for row in rows], tokens)
        for row, length, got in zip(rows, lengths, logits, strict=True):
            np.testing.assert_allclose(got, expected[row][length], atol=atol)

    extend(0, extend(0, model.new_cache(), 7), len(TEXTS[0]))
    last = model.extend(model.new_cache(), TEXTS[0][:11])
    np.testing.assert_allclose(last, expected[0][10:11], atol=atol)

    prefilled = extend(0, model.new_cache(), 13).export()
    caches = [
        model.new_cache(sent_to_another_process(prefilled)),
        model.new_cache(),
        extend(2, model.new_cache(), 5),
    ]
    for rows in [(0, 1, 2), (0, 1, 2), (2, 0, 1), (2, 0), (1,), (0, 1, 2)]:
        step(*rows)
    caches[2].truncate(3)
    step(0, 1, 2)
    caches[0].truncate(9)
    caches[1].park()
    step(0, 1, 2)
    extend(1, caches[1], 15)
    caches[2].truncate(0)
    step(0, 1, 2)


def check_pipeline(model, checkpoint, **settings):
    """Prompts of several lengths, generated together, get transformers' greedy tokens."""
    prompts = [TEXTS[0][:14], TEXTS[1][:1], TEXTS[2][:6]]
    with Pipeline.create("text_generation", model, prefill_chunk_size=5, **settings) as pipeline:
        output = pipeline(prompts, max_new_tokens=8, ignore_eos=True, output_scores=True)
    reference = load_reference(checkpoint)
    for prompt, generation in zip(prompts, output.generations, strict=True):
        assert generation.score.argmax(axis=-1).tolist() == reference_greedy(reference, prompt, 8)
