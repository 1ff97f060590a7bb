"""A model that says what it is told to, and records how it was run."""

from dataclasses import dataclass

import numpy as np

from tests.support.models import EOS, VOCAB_SIZE


@dataclass(eq=False)
class ScriptedCache:
    model: "ScriptedModel"
    tokens: list

    @property
    def length(self):
        return len(self.tokens)

    def export(self, start=0, stop=None):
        return self.tokens[start:stop]

    def truncate(self, length):
        del self.tokens[length:]

    def park(self):
        pass

    def release(self):
        self.model.live.remove(self)


class ScriptedModel:
    """After a prompt of `prompt_length` tokens it emits `script`, and then EOS for ever."""

    fingerprint = "scripted"

    def __init__(self, script=(), prompt_length=1):
        self.script, self.prompt_length = list(script), prompt_length
        self.runs = []  # ("extend", tokens) or ("step", rows)
        self.live = set()

    def new_cache(self, *exported):
        cache = ScriptedCache(self, [token for piece in exported for token in piece])
        self.live.add(cache)
        return cache

    def extend(self, cache, tokens, *, all_logits=False):
        self.runs.append(("extend", len(tokens)))
        rows = [self._append(cache, token) for token in tokens]
        return np.stack(rows if all_logits else rows[-1:])

    def step(self, caches, tokens):
        self.runs.append(("step", len(caches)))
        return [self._append(cache, token) for cache, token in zip(caches, tokens, strict=True)]

    def _append(self, cache, token):
        cache.tokens.append(token)
        index = cache.length - self.prompt_length
        logits = np.zeros(VOCAB_SIZE, np.float32)
        logits[self.script[index] if 0 <= index < len(self.script) else EOS] = 30
        return logits
