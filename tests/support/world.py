"""The real router and the real engines, with an invented model and messages that can be late."""

from collections import defaultdict, deque
from dataclasses import replace

import numpy as np

from operators.generation.cache.manager import KvManager
from operators.generation.engine.draft_model import DraftModel
from operators.generation.engine.engine import Engine
from operators.generation.engine.speculation import Speculator
from operators.machine.cpus import Threads
from operators.models.block_stores import ObjectBlocks
from scheduler.cache.layers import CacheLayout, FullAttention, Recurrent, SlidingWindow
from scheduler.engine.branch_points import ChatMarkers
from scheduler.limits import Limits
from scheduler.messages import Options, Prompt, Request
from scheduler.router.scheduler import Scheduler
from scheduler.router.stats import Stats
from scheduler.shares import Tenant
from tests.support.models import VOCAB_SIZE
from tests.support.scripted import read_tokens, scripted_context, write_tokens

# In the first, a byte is a token. The snapshots of the last three are too large to be frequent.
LAYOUTS = {
    "attention": CacheLayout((FullAttention(16),)),
    "window": CacheLayout((SlidingWindow(16, 40),)),
    "attention+window": CacheLayout((FullAttention(4), SlidingWindow(12, 21))),
    "attention+state": CacheLayout((Recurrent(24), FullAttention(8))),
    "all": CacheLayout((SlidingWindow(4, 5), FullAttention(4), Recurrent(12))),
}
START, END = 20, 21  # The control tokens around a chat's message.
CONTEXT = scripted_context()


class ChecksumModel:
    """Any wrong or missing entry in its cache is likely to change its next token. It has only two
    tokens, so that prefixes often meet and drafts are often right."""

    def __init__(self, limits):
        self.groups = limits.layout.groups
        self.stores = [ObjectBlocks(limits.capacity_bytes // g.block_bytes) for g in self.groups]
        self.runs = []  # For each forward pass, the number of tokens of each sequence.

    def forward(self, segments):
        self.runs.append([len(segment.tokens) for segment in segments])
        return [self._run(*segment[:3]) for segment in segments]

    def choose(self, length, memories):
        return 8 + (hash((length, *memories)) % 97 < 30)

    def continuation(self, tokens, count):
        """What it says after `tokens`, worked out with no cache."""
        tokens, state, taken = list(tokens), 0, 0
        for _ in range(count):
            for token in tokens[taken:]:
                state, taken = hash((state, token)), taken + 1
            memories = [
                state if isinstance(g, Recurrent) else tuple(tokens[-getattr(g, "window", 0) :])
                for g in self.groups
            ]
            tokens.append(self.choose(len(tokens), memories))
        return tokens[len(tokens) - count :]

    def _run(self, table, tokens, num_logits):
        end = table.length + len(tokens)
        lengths, by_group = range(end - num_logits + 1, end + 1), []
        for number, (group, store) in enumerate(zip(self.groups, self.stores, strict=True)):
            blocks = table.blocks[number]
            if isinstance(group, Recurrent):
                states = [store.read([blocks[table.length - 1].id])[0] if table.length else 0]
                for position, token in enumerate(tokens, table.length):
                    states.append(hash((states[-1], token)))
                    if position in blocks:
                        store.write([blocks[position].id], states[-1:])
                by_group.append([states[length - table.length] for length in lengths])
            else:
                write_tokens(store, blocks, table.length, tokens)
                window = getattr(group, "window", end)
                spans = ((max(0, length - window), length) for length in lengths)
                by_group.append([tuple(read_tokens(store, blocks, *span)) for span in spans])
        logits = np.zeros((num_logits, VOCAB_SIZE), np.float32)
        for row, length, *memories in zip(logits, lengths, *by_group, strict=True):
            row[self.choose(length, memories)] = 30
        return logits


class PoorDrafter(ChecksumModel):
    def choose(self, length, memories):
        return super().choose(length, memories) if length % 5 else 7


class Node:
    """An engine, with the messages that are on their way to it and from it."""

    def __init__(self, stage, limits, speculates):
        self.stage, self.model = stage, ChecksumModel(limits)
        markers, own = ChatMarkers({END}, {START, END}), replace(limits, window=120)
        self.kv = KvManager(limits, self.model.stores, markers)
        draft = DraftModel(PoorDrafter(limits), VOCAB_SIZE, own, CONTEXT, markers)
        self.draft_pool = draft._cache.pool
        speculator = Speculator(draft) if speculates and stage == "decode" else None
        self.engine = Engine(
            self.model, self.kv, CONTEXT, limits, Threads(1), speculator=speculator
        )
        self.plans, self.frames = deque(), deque()
        self.pool, self.most_held = self.kv.cache.pool, 0

    @property
    def rows(self):
        return self.engine._rows

    def step(self):
        while self.plans:
            self.engine.apply(self.plans.popleft())
        frames = [self.engine.exchange()]
        if self.engine.can_step:
            frames += [self.engine.step(), self.engine.exchange()]
        self.frames += filter(None, frames)
        self.most_held = max(self.most_held, self.pool.held_bytes)


class World:
    def __init__(
        self,
        kv_bytes=1000,
        decodes=1,
        prefills=1,
        window=64,
        layout="attention",
        speculates=False,
        **limits,
    ):
        self.limits = Limits((2, 4), window, LAYOUTS[layout], kv_bytes, **limits)
        self.scheduler, self.speculates = Scheduler(self.limits), speculates
        self.engines, self.serial = {}, 0
        self.received, self.cached_tokens, self.parcels = defaultdict(list), {}, []
        self.expected = ChecksumModel(self.limits).continuation
        for stage in ["prefill"] * prefills + ["decode"] * decodes:
            self.add(stage)

    def add(self, stage, fingerprint=""):
        self.serial += 1
        self.engines[f"{stage}{self.serial}"] = Node(stage, self.limits, self.speculates)
        self.scheduler.add_replica(f"{stage}{self.serial}", stage, "node", fingerprint)

    def kill(self, name):
        self.scheduler.remove_replica(name)
        return self.engines.pop(name).stage

    def submit(
        self, name, new=10, prompts=1, copies=1, length=5, client="client", tokens=None, **fields
    ):
        if "owner" in fields:
            fields["tenant"] = Tenant(fields.pop("owner"))
        prompt = Prompt(tuple(tokens or [7] * length), seed=0, **fields)
        self.scheduler.submit(client, Request(name, (prompt,) * prompts, copies, Options(new)))

    def plan(self, name):
        if plan := self.scheduler.take_plan(name):
            self.engines[name].plans.append(plan)

    def step(self, name):
        self.engines[name].step()

    def report(self, name):
        while self.engines[name].frames:
            frame = self.engines[name].frames.popleft()
            self.parcels += frame.parcels
            for updates in self.scheduler.apply(name, frame).values():
                for update in updates:
                    assert update.error is None
                    self.received[update.sequence[:3]].append(update.token)
                    self.cached_tokens.setdefault(update.request, update.cached_tokens)

    def run(self, rounds, names=None):
        for name in list(names or self.engines) * rounds:
            self.plan(name)
            self.step(name)
            self.report(name)

    def finish(self):
        for _ in range(5000):
            if not self.scheduler.requests:
                return self.run(3)
            self.run(1)
        raise AssertionError("the requests never ended")

    def ask(self, tokens, new=3, **fields):
        """Runs one request to its end. Returns how many of its prompt's tokens were computed."""
        before, name = self.computed(), f"asked{len(self.cached_tokens)}"
        self.submit(name, new, tokens=tokens, **fields)
        self.finish()
        copies = fields.get("copies", 1)
        assert [self.received[name, 0, n] for n in range(copies)] == [
            self.expected(tokens, new)
        ] * copies
        return self.computed() - before - copies * (new - 1)

    def computed(self):
        return sum(replica.tokens_processed for replica in self.scheduler.replicas.values())

    def stats(self):
        return Stats(self.scheduler).report()

    def counts(self):
        stats = self.stats()
        return stats["active_sequences"], stats["waiting_sequences"], stats["kv_tokens_reserved"]

    def assert_nothing_is_left(self):
        assert self.counts() == (0, 0, 0)
        assert not self.scheduler.transfers
        held = self.scheduler._reservations
        assert not any((held.sequences, held.priorities, held._kv_bytes))
        for name, replica in self.scheduler.replicas.items():
            node = self.engines[name]
            assert not any((replica.count, replica.load, replica.sending))
            assert not any((replica.coming, replica.copies, replica.jobs, node.rows))
            assert (
                node.pool.held_bytes == replica.held_bytes == node.kv._sender.bytes_under_way == 0
            )
            assert node.draft_pool.held_bytes == 0
            assert replica.index._names == node.pool.index._names
            assert node.pool.index.num_bytes <= min(self.limits.prefix_bytes or 0, node.pool.budget)
