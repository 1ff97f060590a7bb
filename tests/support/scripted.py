"""A model that says what it is told to, and records how it was run."""

import numpy as np

from operators.generation.engine.sequence import SequenceContext
from operators.generation.text.detokenizer import Vocabulary
from operators.generation.text.grammar import Grammars
from scheduler.pages import PAGE_TOKENS
from tests.support.models import EOS, VOCAB_SIZE, byte_level_tokenizer

TOKENIZER = byte_level_tokenizer().backend_tokenizer


def scripted_context():
    grammars = Grammars(TOKENIZER, VOCAB_SIZE, [EOS])
    return SequenceContext(Vocabulary(TOKENIZER), grammars, window=4096)


class ScriptedModel:
    """After a prompt of `prompt_length` tokens it emits `script`, and then EOS for ever.

    Its KV is the tokens themselves, so a test can see what a sequence attends to.
    """

    fingerprint = "scripted"

    def __init__(self, script=(), prompt_length=1):
        self.script, self.prompt_length = list(script), prompt_length
        self.runs = []  # For each forward pass, the number of tokens of each sequence.
        self.pages = {}

    def new_replica(self, *_):
        """The same script, with KV pages of its own."""
        replica = ScriptedModel()
        replica.next_token, replica.runs = self.next_token, self.runs
        return replica

    def forward(self, segments):
        self.runs.append([len(segment.tokens) for segment in segments])
        for table, tokens, *_ in segments:
            for position, token in enumerate(tokens, table.length):
                page = table.pages[position // PAGE_TOKENS]
                self.pages.setdefault(page, [None] * PAGE_TOKENS)[position % PAGE_TOKENS] = token
        return [self._logits(*segment[:3]) for segment in segments]

    def read_pages(self, pages):
        return [list(self.pages[page]) for page in pages]

    def write_pages(self, pages, contents):
        self.pages.update(zip(pages, map(list, contents), strict=True))

    def next_token(self, seen):
        index = len(seen) - self.prompt_length
        return self.script[index] if 0 <= index < len(self.script) else EOS

    def _logits(self, table, tokens, num_logits):
        seen = [t for page in table.pages for t in self.pages.get(page, [None] * PAGE_TOKENS)]
        logits, end = np.zeros((num_logits, VOCAB_SIZE), np.float32), table.length + len(tokens)
        for row, length in zip(logits, range(end - num_logits + 1, end + 1), strict=True):
            row[self.next_token(seen[:length])] = 30
        return logits
