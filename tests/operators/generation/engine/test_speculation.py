"""Speculation against invented costs: it gains where it can, and never costs."""

import math
import random
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

from operators.generation.cache.manager import KvManager
from operators.generation.engine.draft_model import DraftModel
from operators.generation.engine.engine import Engine
from operators.generation.engine.prompt_lookup import PromptLookup, lookup_hit_rates
from operators.generation.engine.speculation import Speculator
from operators.machine.cpus import Threads
from operators.models.block_stores import ObjectBlocks
from scheduler.cache.layers import CacheLayout, FullAttention
from scheduler.engine.branch_points import ChatMarkers
from scheduler.limits import Limits
from scheduler.messages import Batch, Job, Options, Plan, Prompt, SequenceId
from scheduler.shares import Tenant
from tests.support.models import VOCAB_SIZE
from tests.support.scripted import scripted_context

LIMITS = Limits((1, 16), 4096, CacheLayout((FullAttention(16),)), 10**6, prefix_bytes=10**6)
CONTEXT = scripted_context()
WORDS = range(10, 250)
# The seconds of a step with so many tokens.
MACHINES = {
    "memory-bound": lambda tokens: math.hypot(0.09, 0.007 * tokens),
    "balanced": lambda tokens: math.hypot(0.09, 0.035 * tokens),
    "long context": lambda tokens: 0.04 + 0.05 * tokens,
    "arithmetic-bound": lambda tokens: 0.09 * tokens,
}


class Model:
    """The scripts of all sequences begin with different tokens. It guesses them with some `skill`,
    which is 1 for the model itself, and is mostly less confident where it is wrong."""

    def __init__(self, run, seconds, skill=1.0):
        self.stores, self.tokens_read = [ObjectBlocks(10**6)], 0
        self._run, self._seconds, self._skill = run, seconds, skill

    def forward(self, segments):
        tokens, noise = sum(len(segment.tokens) for segment in segments), self._run.noise
        self.tokens_read += tokens
        slowdown = 5 if noise.random() < 0.01 else noise.uniform(0.85, 1.15)
        self._run.now += self._seconds(tokens) * slowdown * self._run.slowdown(self)
        self._run.fair_seconds += self._seconds(tokens)
        return [self._logits(*segment[:3]) for segment in segments]

    def _logits(self, table, tokens, count):
        first_page = [table.blocks[0][0].id]
        if not table.length:
            self.stores[0].write(first_page, tokens[:1])
        script = self._run.scripts.get(self.stores[0].read(first_page)[0], [9, 9])
        end = table.length + len(tokens)
        logits, rng = np.zeros((count, VOCAB_SIZE), np.float32), self._run.noise
        for row, token in zip(logits, script[end - count + 1 : end + 1], strict=True):
            is_right = rng.random() < self._skill
            row[token if is_right else 9] = rng.uniform(5, 11) if is_right else rng.uniform(3, 7)
        return logits


class Run:
    def __init__(self, monkeypatch, machine, *, skill=None, draft_share=0.1):
        self.now = self.fair_seconds = 0.0  # The second leaves out the noise that the engine sees.
        self.noise, self.scripts, self.slowdown = random.Random(0), {}, lambda model: 1
        for module in ("engine", "draft_model"):
            clock = SimpleNamespace(perf_counter=lambda: self.now)
            monkeypatch.setattr(f"operators.generation.engine.{module}.time", clock)
        seconds, draft_model = MACHINES[machine], None
        if skill is not None:
            self.drafter = Model(self, lambda tokens: draft_share * seconds(tokens), skill)
            draft_model = DraftModel(self.drafter, VOCAB_SIZE, LIMITS, CONTEXT, ChatMarkers())
        model, speculator = Model(self, seconds), Speculator(draft_model)
        kv = KvManager(LIMITS, model.stores, ChatMarkers())
        self.engine = Engine(model, kv, CONTEXT, LIMITS, Threads(1), speculator=speculator)

    def reply(self, scripts, prompt_length=20, owner=""):
        """Returns the seconds that the replies took after their first tokens."""
        self.scripts |= {script[0]: script + [9] * 20 for script in scripts}
        jobs = []
        for script in scripts:
            prompt = Prompt(tuple(script[:prompt_length]), 0, tenant=Tenant(owner))
            ids = (SequenceId(str(script[0]), 0, 0),)
            jobs.append(Job(ids, prompt, (), Options(len(script) - prompt_length)))
        self.engine.apply(Plan(jobs))
        updates = []
        while self.engine.backlog_tokens:
            updates += self.engine.step().updates
        self.engine.apply(Plan(batches=(Batch(16, tuple(job.sequences[0] for job in jobs)),)))
        start = self.fair_seconds
        while self.engine.can_step:
            updates += self.engine.step().updates
        self.tokens = {s[0]: [u.token for u in updates if u.request == str(s[0])] for s in scripts}
        return self.fair_seconds - start


@cache
def script(work, number, length=140):
    rng, tokens = random.Random(f"{work}{number}"), [WORDS[number]]
    while len(tokens) < length:
        if work == "copying" and len(tokens) > 30:
            tokens += tokens[1:31]
        elif work == "chat" and len(tokens) > 10 and rng.random() < 0.1:  # A phrase comes again.
            start = rng.randrange(1, len(tokens) - 5)
            tokens += tokens[start : start + rng.choice([2, 2, 3, 3, 4, 6])]
        else:  # With four symbols, short matches abound and predict nothing.
            tokens.append(rng.choice(WORDS[:4] if work == "false matches" else WORDS))
    return tokens[:length]


def speedup(monkeypatch, machine, work, rows, **settings):
    """Over six replies or one batch, whose plain steps would each take the machine's seconds."""
    run, turns, seconds = Run(monkeypatch, machine, **settings), max(1, 6 // rows), 0
    for turn in range(turns):
        scripts = [script(work, turn * rows + row) for row in range(rows)]
        seconds += run.reply(scripts)
        assert run.tokens == {s[0]: s[20:] for s in scripts}
    return turns * 119 * MACHINES[machine](rows) / seconds


@pytest.mark.parametrize(
    ("work", "rows"), [("chat", 1), ("chat", 3), ("false matches", 1), ("false matches", 16)]
)
@pytest.mark.parametrize("machine", MACHINES)
def test_prompt_lookup_never_costs(monkeypatch, machine, work, rows):
    assert speedup(monkeypatch, machine, work, rows) >= 0.98


@pytest.mark.parametrize("rows", [1, 6])
@pytest.mark.parametrize(("skill", "draft_share"), [(0.0, 0.1), (0.3, 0.1), (0.7, 0.1), (1.0, 1.0)])
@pytest.mark.parametrize("machine", MACHINES)
def test_a_draft_model_never_costs(monkeypatch, machine, skill, draft_share, rows):
    assert speedup(monkeypatch, machine, "chat", rows, skill=skill, draft_share=draft_share) >= 0.98


def test_drafts_gain_where_a_step_waits_for_memory(monkeypatch):
    assert speedup(monkeypatch, "memory-bound", "copying", 1) > 4
    assert speedup(monkeypatch, "memory-bound", "copying", 3) > 2
    assert speedup(monkeypatch, "memory-bound", "chat", 1, skill=0.7) > 1.9
    assert speedup(monkeypatch, "balanced", "chat", 1, skill=0.7) > 1.25


@pytest.mark.parametrize("spell", ["slow", "wrong"])
def test_a_draft_model_is_used_again_after_a_bad_spell(monkeypatch, spell):
    run = Run(monkeypatch, "memory-bound", skill=0.7 if spell == "slow" else 0.0)
    run.slowdown = lambda model: 100 if model is run.drafter and spell == "slow" else 1
    during = [run.reply([script("chat", number)]) for number in range(4)]
    run.slowdown, run.drafter._skill = lambda model: 1, 0.7
    after = [run.reply([script("chat", number)]) for number in range(4, 8)]
    assert after[-1] < 0.6 * during[-1]


def test_a_draft_model_reads_the_end_of_a_long_prompt_and_keeps_it_for_its_owner(monkeypatch):
    run, whole = Run(monkeypatch, "memory-bound", skill=1.0, draft_share=0.01), script("", 0, 3200)

    def tokens_read(prompt_length, owner):
        before = run.drafter.tokens_read
        run.reply([whole[: prompt_length + 40]], prompt_length, owner)
        return run.drafter.tokens_read - before

    first, next_turn, stranger = (
        tokens_read(3000, "a"),
        tokens_read(3060, "a"),
        tokens_read(3060, "b"),
    )
    assert 440 < first < stranger < 1000
    assert next_turn < first - 350


def test_a_draft_model_that_fails_harms_no_reply(monkeypatch, caplog):
    def fail_later(model):
        if model is run.drafter and model.tokens_read > 60:
            raise MemoryError
        return 1

    run, tokens = Run(monkeypatch, "memory-bound", skill=0.9), script("chat", 0)
    run.slowdown = fail_later
    run.reply([tokens])
    assert run.tokens == {tokens[0]: tokens[20:]}
    assert caplog.text.count("The draft model failed") == 1


def test_a_short_reply_is_not_held_up_by_the_draft_models_reading(monkeypatch):
    run = Run(monkeypatch, "balanced", skill=1.0)
    run.reply([script("chat", 1)])
    before = run.drafter.tokens_read
    assert before > 100
    run.reply([script("", 0, 710)], 700)
    assert run.drafter.tokens_read - before < 5


def test_lookup_goes_on_from_the_longest_match_and_round_a_loop():
    tokens = [1, 2, 3, 4, 5, 9, 2, 3, 6, 1, 2]
    lookup = PromptLookup(tokens, lookup_hit_rates())
    tokens.append(3)
    assert lookup.follow()
    assert lookup.propose(2, 0).tokens == [4, 5]
    tokens.append(7)
    assert not lookup.follow()
    tokens += [8, 7, 8]
    assert lookup.follow()
    assert lookup.propose(5, 0).tokens == [7, 8, 7, 8, 7]
