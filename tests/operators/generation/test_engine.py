"""The engine, on a model that records how it is run."""

import pytest

from operators.generation.engine.engine import Engine
from operators.generation.engine.sequence import SequenceContext
from operators.generation.text.detokenizer import Vocabulary
from operators.generation.text.grammar import Grammars
from scheduler.limits import Limits
from scheduler.messages import Batch, Handoff, Job, Options, Plan, Prompt, SequenceId
from tests.support.models import EOS, VOCAB_SIZE, byte_level_tokenizer
from tests.support.scripted import ScriptedModel

TOKENIZER = byte_level_tokenizer().backend_tokenizer


@pytest.fixture
def model():
    return ScriptedModel()


def new_engine(model, *, kv_tokens=10_000, prefix_tokens=0, speculates=False):
    context = SequenceContext(
        Vocabulary(TOKENIZER), Grammars(TOKENIZER, VOCAB_SIZE, [EOS]), window=4096
    )
    limits = Limits((1, 2, 4), 4096, kv_tokens, prefix_tokens=prefix_tokens)
    return Engine(model, context, limits, chunk_size=100, speculates=speculates)


@pytest.fixture
def engine(model):
    return new_engine(model)


def job(name, length=1, stage="decode", copies=1, generated=(), handoff=None, **options):
    ids = tuple(SequenceId(name, 0, copy) for copy in range(copies))
    return Job(ids, Prompt((9,) * length, 0), generated, Options(50, **options), stage, handoff)


def batch(size, *jobs):
    return Batch(size, tuple(job.sequences[0] for job in jobs))


def test_planned_batches_take_turns(engine, model):
    jobs = [job(name) for name in "abcdef"]
    engine.apply(Plan(jobs, batches=(batch(4, *jobs[:4]), batch(2, *jobs[4:]))))
    frames = [engine.step() for _ in range(4)]
    assert model.runs == [("step", 4), ("step", 2)] * 2
    assert [dict(frame.steps_by_batch_size) for frame in frames] == [{4: 1}, {2: 1}] * 2
    assert [frame.urgent for frame in frames] == [True, True, False, False]


def test_a_long_prompt_and_a_running_stream_alternate(engine, model):
    running, long = job("running"), job("long", 2000)
    engine.apply(Plan([running, long], batches=(batch(2, running, long),)))
    for _ in range(40):
        engine.step()
    assert model.runs == [("extend", 100), ("step", 1)] * 19 + [("extend", 100), ("step", 2)]


def test_copies_share_one_prefill_and_one_handoff(engine, model):
    engine.apply(Plan([job("a", 30, "prefill", copies=3)]))
    frame = engine.step()
    assert model.runs == [("extend", 30)]
    assert len(frame.updates) == len(frame.handoffs[0].sequences) == 3
    assert engine.idle
    assert not model.live


def test_a_drop_in_mid_prefill_frees_the_row_before_the_next_chunk(engine, model):
    long = job("a", 1000, "prefill")
    engine.apply(Plan([long]))
    assert engine.step().kv_tokens_held == 100
    engine.apply(Plan(drop=long.sequences))
    assert engine.step().kv_tokens_held == 0
    assert (model.runs, model.live) == ([("extend", 100)], set())


@pytest.mark.parametrize(
    ("fingerprint", "run"), [("scripted", ("step", 1)), ("other", ("extend", 21))]
)
def test_kv_from_another_form_of_the_model_is_computed_again(engine, model, fingerprint, run):
    handed = job("a", 20, generated=(5,), handoff=Handoff((), fingerprint, [9] * 20))
    engine.apply(Plan([handed], batches=(batch(1, handed),)))
    engine.step()
    assert model.runs == [run]


def test_a_sequence_resumes_in_the_middle_of_a_stop_string(engine, model):
    model.script = TOKENIZER.encode("aEND").ids
    resumed = job("a", generated=tuple(model.script[:3]), stop=("END",))
    engine.apply(Plan([resumed], batches=(batch(1, resumed),)))
    [update] = engine.step().updates
    assert (update.text, update.finish_reason) == ("", "stop")


def test_a_failed_step_fails_its_own_batch_alone(engine, model, monkeypatch):
    unlucky, other = job("unlucky"), job("other")
    engine.apply(Plan([unlucky, other], batches=(batch(1, unlucky), batch(1, other))))
    with monkeypatch.context() as patch:
        patch.setattr(model, "step", lambda *_: 1 / 0)
        assert "ZeroDivisionError" in engine.step().updates[0].error
    assert [(u.sequence.request, u.error) for u in engine.step().updates] == [("other", None)]
    assert len(model.live) == 1


def test_a_short_prompt_passes_long_ones_and_the_oldest_still_advances(engine, model):
    engine.apply(Plan([job(name, 1000, "prefill") for name in "ab"] + [job("c", 7, "prefill")]))
    ended = [u.sequence.request for _ in range(21) for u in engine.step().updates]
    assert (ended, model.runs[1]) == (["c", "a", "b"], ("extend", 7))


def test_cached_prefixes_give_way_to_running_sequences(model):
    engine = new_engine(model, kv_tokens=200, prefix_tokens=1000)
    engine.apply(Plan([job("a", 97, "prefill")]))
    assert list(engine.step().prefixes.values()) == [True] * 6
    engine.apply(Plan([job("b", 150, handoff=Handoff((), "scripted", [9] * 149))]))
    assert list(engine.step().prefixes.values()) == [False] * 6  # Of 9; 149 + 48 fit.
