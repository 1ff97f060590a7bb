"""A model that says what it is told to, and records how it was run."""

import numpy as np

from operators.generation.engine.sampling import Sampler
from operators.generation.engine.sequence import SequenceContext
from operators.generation.text.detokenizer import Vocabulary
from operators.generation.text.grammar import Grammars
from operators.machine.cpus import Threads
from operators.models.block_stores import ObjectBlocks
from scheduler.cache.prefixes import PAGE_TOKENS
from tests.support.models import EOS, VOCAB_SIZE, byte_level_tokenizer

TOKENIZER = byte_level_tokenizer().backend_tokenizer


def scripted_context():
    grammars = Grammars(TOKENIZER, VOCAB_SIZE, [EOS])
    sampler = Sampler(Threads(1))
    return SequenceContext(Vocabulary(TOKENIZER), grammars, sampler, VOCAB_SIZE, window=4096)


class ScriptedModel:
    """After a prompt of `prompt_length` tokens it emits `script`, and then EOS for ever.

    Its KV is the tokens themselves, so a test can see what a sequence attends to.
    """

    def __init__(self, script=(), prompt_length=1):
        self.script, self.prompt_length = list(script), prompt_length
        self.runs = []  # For each forward pass, the number of tokens of each sequence.
        self.stores = [ObjectBlocks(10**6)]

    def new_replica(self, *_):
        """The same script, with KV pages of its own."""
        replica = ScriptedModel()
        replica.next_token, replica.runs = self.next_token, self.runs
        return replica

    def forward(self, segments):
        self.runs.append([len(segment.tokens) for segment in segments])
        for table, tokens, *_ in segments:
            write_tokens(self.stores[0], table.blocks[0], table.length, tokens)
        return [self._logits(*segment[:3]) for segment in segments]

    def next_token(self, seen):
        index = len(seen) - self.prompt_length
        return self.script[index] if 0 <= index < len(self.script) else EOS

    def _logits(self, table, tokens, num_logits):
        logits, end = np.zeros((num_logits, VOCAB_SIZE), np.float32), table.length + len(tokens)
        seen = read_tokens(self.stores[0], table.blocks[0], 0, end)
        for row, length in zip(logits, range(end - num_logits + 1, end + 1), strict=True):
            row[self.next_token(seen[:length])] = 30
        return logits


def write_tokens(store, pages, start, tokens):
    for position, token in enumerate(tokens, start):
        ids = [pages[position // PAGE_TOKENS].id]
        page = list(store.read(ids)[0] or [None] * PAGE_TOKENS)
        page[position % PAGE_TOKENS] = token
        store.write(ids, [page])


def read_tokens(store, pages, start, stop):
    ids = [pages[index].id for index in range(start // PAGE_TOKENS, -(-stop // PAGE_TOKENS))]
    return [token for page in store.read(ids) for token in page][start % PAGE_TOKENS :][
        : stop - start
    ]
