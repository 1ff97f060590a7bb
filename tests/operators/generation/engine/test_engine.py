"""The engine, on a model that records how it is run."""

from dataclasses import replace

import pytest

from operators.generation.cache.manager import KvManager
from operators.generation.engine.engine import Engine
from operators.generation.engine.sampling import Sampler
from operators.generation.engine.scores import Scores
from operators.generation.engine.speculation import Speculator
from operators.machine.cpus import Threads
from scheduler.cache.layers import CacheLayout, FullAttention
from scheduler.engine.branch_points import ChatMarkers
from scheduler.limits import Limits
from scheduler.messages import Batch, Handoff, Job, Options, Plan, Prompt, SequenceId
from tests.support.scripted import TOKENIZER, ScriptedModel, scripted_context


@pytest.fixture
def model():
    return ScriptedModel()


def new_engine(model, *, kv_bytes=10_000, speculates=False, **limits):
    layout = CacheLayout((FullAttention(16),))  # A byte for each token.
    limits = Limits((1, 2, 4), 4096, layout, kv_bytes, chunk_tokens=100, **limits)
    kv, speculator = (
        KvManager(limits, model.stores, ChatMarkers()),
        Speculator() if speculates else None,
    )
    return Engine(model, kv, scripted_context(), limits, Threads(1), speculator=speculator)


@pytest.fixture
def engine(model):
    return new_engine(model)


def job(name, length=1, stage="decode", copies=1, generated=(), **options):
    ids = tuple(SequenceId(name, 0, copy) for copy in range(copies))
    handoffs = (Handoff(ids, None),) if stage == "prefill" else ()
    return Job(
        ids, Prompt((9,) * length, 0, salt=name), generated, Options(50, **options), handoffs
    )


def batch(size, *jobs):
    return Batch(size, tuple(job.sequences[0] for job in jobs))


def test_planned_batches_share_a_forward_pass_and_each_is_counted(engine, model):
    jobs = [job(name) for name in "abcdefghij"]
    batches = batch(4, *jobs[:4]), batch(4, *jobs[4:8]), batch(2, *jobs[8:])
    engine.apply(Plan(jobs, batches=batches))
    frame = engine.step()
    assert model.runs == [[1] * 10]
    assert (frame.steps_by_batch_size, frame.rows_by_batch_size) == ({4: 2, 2: 1}, {4: 8, 2: 2})


@pytest.mark.parametrize("shared_rows", [0, 5])
def test_batches_that_cannot_share_a_step_take_turns(model, shared_rows):
    engine = new_engine(model, shared_rows=shared_rows)
    jobs = [job(name) for name in "abcdef"]
    engine.apply(Plan(jobs, batches=(batch(4, *jobs[:4]), batch(2, *jobs[4:]))))
    frames = [engine.step() for _ in range(4)]
    assert model.runs == [[1] * 4, [1] * 2] * 2
    assert [dict(frame.steps_by_batch_size) for frame in frames] == [{4: 1}, {2: 1}] * 2
    assert [frame.urgent for frame in frames] == [True, True, False, False]


def test_a_long_prompts_chunks_ride_with_a_running_streams_steps(engine, model):
    running, long = job("running"), job("long", 2000)
    engine.apply(Plan([running, long], batches=(batch(2, running, long),)))
    for _ in range(21):
        engine.step()
    assert model.runs == [[1, 100]] * 20 + [[1, 1]]


def test_copies_share_one_prefill_and_one_handoff(engine, model):
    engine.apply(Plan([job("a", 30, "prefill", copies=3)]))
    frame = engine.step()
    assert model.runs == [[30]]
    assert len(frame.updates) == len(frame.handoffs[0].sequences) == 3
    assert not engine.is_busy
    assert frame.held_bytes == 0


def test_a_drop_in_mid_prefill_frees_the_row_before_the_next_chunk(engine, model):
    long = job("a", 1000, "prefill")
    engine.apply(Plan([long]))
    assert engine.step().held_bytes == 112
    engine.apply(Plan(drop=long.sequences))
    assert engine.step().held_bytes == 0
    assert model.runs == [[100]]


def test_a_sequence_resumes_in_the_middle_of_a_stop_string(engine, model):
    model.script = TOKENIZER.encode("aEND").ids
    resumed = job("a", generated=tuple(model.script[:3]), stop=("END",))
    engine.apply(Plan([resumed], batches=(batch(1, resumed),)))
    [update] = engine.step().updates
    assert (update.text, update.finish_reason) == ("", "stop")


def test_a_failed_step_fails_its_own_batch_alone(model, monkeypatch):
    engine = new_engine(model, shared_rows=1)
    unlucky, other = job("unlucky"), job("other")
    engine.apply(Plan([unlucky, other], batches=(batch(1, unlucky), batch(1, other))))
    with monkeypatch.context() as patch:
        patch.setattr(model, "forward", lambda *_: 1 / 0)
        assert "ZeroDivisionError" in engine.step().updates[0].error
    frame = engine.step()
    assert [(u.sequence.request, u.error) for u in frame.updates] == [("other", None)]
    assert frame.held_bytes == 16


def test_a_short_prompt_passes_long_ones_and_the_oldest_still_advances(engine, model):
    engine.apply(Plan([job(name, 1000, "prefill") for name in "ab"] + [job("c", 7, "prefill")]))
    ended = [u.sequence.request for _ in range(21) for u in engine.step().updates]
    assert (ended, model.runs[1]) == (["c", "a", "b"], [7])


def test_cached_prefixes_give_way_to_running_sequences(model):
    engine = new_engine(model, kv_bytes=192, prefix_bytes=1000)
    engine.apply(Plan([job("a", 97, "prefill")]))
    assert list(engine.step().blocks.values()) == [True] * 7
    engine.apply(Plan([job("b", 150)]))
    assert list(engine.step().blocks.values()) == [False] * 2 + [True] * 6  # 12 pages fit.


def test_a_batch_its_drafts_and_a_chunk_are_one_forward_pass(free_drafts):
    model = ScriptedModel([9] * 50, prompt_length=8)
    engine, jobs = new_engine(model, speculates=True), [job("a", 8), job("b", 8)]
    engine.apply(Plan(jobs, batches=(batch(2, *jobs),)))
    engine.step()
    engine.apply(Plan([job("long", 500)], batches=(batch(2, *jobs),)))
    frame = engine.step()
    assert model.runs == [[8, 8], [16, 16, 70]]
    assert (len(frame.updates), frame.drafts) == (32, {"proposed": 30, "accepted": 30})


def test_a_prompt_that_the_model_cannot_run_fails_alone_in_a_packed_step(engine, model):
    def forward(segments, real=model.forward):
        assert all(len(segment.tokens) != 13 for segment in segments), "unlucky"
        return real(segments)

    model.forward, jobs = forward, [job("running"), job("bad", 13), job("good", 12)]
    engine.apply(Plan(jobs, batches=(batch(4, *jobs),)))
    failed = {update.request: bool(update.error) for update in engine.step().updates}
    assert failed == {"running": False, "bad": True, "good": False}


def test_broken_logits_fail_their_own_sequence_alone(engine, model):
    def forward(segments, real=model.forward):
        logits = real(segments)
        logits[0][0, 5] = float("nan")
        return logits

    model.forward, jobs = forward, [job("broken"), job("good")]
    engine.apply(Plan(jobs, batches=(batch(2, *jobs),)))
    errors = [update.error for update in engine.step().updates]
    assert errors == ["FloatingPointError: the model's logits are not finite", None]


def test_a_draw_that_the_sampler_refuses_fails_alone(engine, monkeypatch):
    def choose(self, logits, draws, real=Sampler.choose):
        assert all(draw.position != 13 for _, draw in draws), "unlucky"
        return real(self, logits, draws)

    monkeypatch.setattr(Sampler, "choose", choose)
    jobs = [job("running"), job("bad", 13), job("good", 12)]
    engine.apply(Plan(jobs, batches=(batch(4, *jobs),)))
    failed = {update.request: bool(update.error) for update in engine.step().updates}
    assert failed == {"running": False, "bad": True, "good": False}


def test_scores_that_cannot_be_joined_fail_their_own_sequence_alone(engine, monkeypatch):
    monkeypatch.setattr(Scores, "joined", lambda parts: 1 / 0)
    scored = job("scored", 5)
    jobs = [job("running"), replace(scored, options=Options(0, logprobs=0))]
    engine.apply(Plan(jobs, batches=(batch(2, *jobs),)))
    failed = {update.request: bool(update.error) for update in engine.step().updates}
    assert failed == {"running": False, "scored": True}


@pytest.mark.parametrize(("score_from", "runs"), [(0, [[200], [30]]), (1, [[100], [100], [30]])])
def test_a_prompt_gets_large_chunks_unless_it_is_scored(model, score_from, runs):
    engine, long = new_engine(model, large_chunk_tokens=200), job("long", 230, logprobs=0)
    engine.apply(Plan([replace(long, prompt=replace(long.prompt, score_from=score_from))]))
    while engine.backlog_tokens:
        engine.step()
    assert model.runs == runs
