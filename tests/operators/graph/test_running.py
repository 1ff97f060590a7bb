"""Every graph is run both ways: by a plain call, and on an event loop."""

import asyncio
import contextvars
import inspect
import threading

import pytest
from pydantic import BaseModel

from tests.support.waiting import wait_until
from tokenloom import (
    GenerationError,
    GraphRouter,
    InferenceState,
    InvalidRequestError,
    LinearRouter,
    Operator,
    OperatorScheduler,
    Pipeline,
    PipelineState,
    StreamingOutput,
)


class Number(BaseModel):
    value: int


class AddOne(Operator):
    input_schema = output_schema = Number

    def run(self, inp, **kwargs):
        return {"value": inp.value + 1}


class Do(Operator):
    def __init__(self, run, when=lambda inp: True):
        self.run, self.can_operate = run, when


class Each(Pipeline):
    def expand_inputs(self, items, batch_size):
        return items, len(items)

    def condense_inputs(self, outputs):
        return outputs


def chain(*ops, **options):
    return Pipeline(list(ops), LinearRouter(len(ops)), **options)


def each(op, **options):
    return Each({"op": op}, GraphRouter("END", "SPLIT", SPLIT_ROUTE), **options)


SPLIT_ROUTE = {"SPLIT": "op", "op": "JOIN", "JOIN": "END"}


@pytest.fixture(params=["sync", "async"])
def call(request):
    """Calls a pipeline. A stream comes back as a tuple."""

    def plain(pipeline, *args, **kwargs):
        result = pipeline(*args, **kwargs)
        return tuple(result) if inspect.isgenerator(result) else result

    async def on_loop(pipeline, *args, **kwargs):
        result = await pipeline.run_async(*args, **kwargs)
        return tuple([chunk async for chunk in result]) if inspect.isasyncgen(result) else result

    return plain if request.param == "sync" else lambda *a, **k: asyncio.run(on_loop(*a, **k))


def test_a_line_of_operators_takes_any_form_of_its_input(call):
    pipeline = chain(AddOne(), chain(AddOne(), AddOne()))
    assert (pipeline.input_schema, pipeline.output_schema) == (Number, Number)
    assert call(pipeline, Number(value=5)) == call(pipeline, value=5) == Number(value=8)
    assert call(pipeline, 5) == call(pipeline, {"value": 5}) == Number(value=8)
    with pytest.raises(InvalidRequestError, match="value: Input should be a valid integer"):
        call(pipeline, value="five")
    with pytest.raises(InvalidRequestError, match="value: give it once"):
        call(pipeline, 5, value=5)


def test_a_dict_becomes_keywords_and_states_reach_those_who_ask(call):
    shared, state = PipelineState(), InferenceState()
    shared.create_state({"factor": 10})

    def combine(a, b, inference_state, pipeline_state):
        return (a + b + inference_state.get_state("seen")) * pipeline_state.get_state("factor")

    spread = Do(lambda n: ({"a": n, "b": 1}, {"seen": 100}))
    assert call(chain(spread, Do(combine), pipeline_state=shared), 2, inference_state=state) == 1030
    assert state.current_state == {"seen": 100}
    assert set(state.timings) == {"0", "1"}


def test_branches_and_loops(call):
    ops = {
        "start": Do(lambda n: [n]),
        "halve": Do(lambda ns: [*ns, ns[-1] // 2], when=lambda ns: ns[-1] % 2 == 0),
        "triple": Do(lambda ns: [*ns, ns[-1] * 3 + 1], when=lambda ns: ns[-1] > 1),
    }
    router = GraphRouter("END", "start", dict.fromkeys(ops, ("END", "halve", "triple")))
    assert call(Pipeline(ops, router), 3) == [3, 10, 5, 16, 8, 4, 2, 1]


def test_a_branch_that_nobody_takes_is_an_error(call):
    ops = {"a": AddOne(), "b": Do(str, when=lambda inp: False)}
    with pytest.raises(ValueError, match=r"none of the operators \['b'\]"):
        call(Pipeline(ops, GraphRouter("END", "a", {"a": ["b"], "b": "END"})), 1)


def test_split_items_run_together_each_on_its_own_state(call):
    all_there = threading.Barrier(3, timeout=60)

    def note(item, inference_state):
        inference_state.get_state("log").append(item)
        all_there.wait()
        return inference_state.get_state("log")

    state = InferenceState()
    state.create_state({"log": [0]})
    assert call(each(Do(note)), [1, 2, 3], inference_state=state) == [[0, 1], [0, 2], [0, 3]]
    assert state.get_state("log") == [0]
    assert call(each(Do(note)), []) == []


def test_an_error_in_a_branch_reaches_the_caller(call):
    with pytest.raises(ZeroDivisionError):
        call(each(Do(lambda n: 1 / n)), [1, 0, 2])


def test_an_output_that_breaks_its_schema_blames_the_operator(call):
    class Broken(AddOne):
        def run(self, inp):
            return {"amount": 1}

    with pytest.raises(GenerationError, match=r"output of Broken.*value: Field required"):
        call(chain(Broken()), 1)


def test_a_scheduler_runs_the_operators(call):
    where = Do(lambda _: threading.current_thread())
    assert len(set(call(each(where, schedulers=[OperatorScheduler()]), [1, 2, 3]))) == 1


def countdown():
    ops = {
        "start": Do(lambda n, streaming=False: (n, {"streaming": streaming})),
        "step": Do(lambda n: n - 1, when=lambda n: n > 0),
        "emit": Do(lambda n: StreamingOutput(data_to_yield=f"{n}!", data_to_return=n)),
    }
    again = ["step", "END"]
    router = GraphRouter("END", "start", {"start": again, "step": again})
    streaming = GraphRouter("END", "start", {"start": again, "step": "emit", "emit": again})
    return Pipeline(ops, router, [OperatorScheduler()], generator_router=streaming)


def test_a_stream_follows_the_generator_router(call):
    assert call(countdown(), 3) == 0
    assert call(countdown(), 3, streaming=True) == ("2!", "1!", "0!")
    assert call(countdown(), 0, streaming=True) == ()
    assert call(chain(countdown(), Do(lambda text: text * 2)), 2, streaming=True) == (
        "1!1!",
        "0!0!",
    )


def test_streamed_branches_come_in_order(call):
    ops = {
        "start": Do(lambda items: (items, {"streaming": True})),
        "op": Do(lambda n: StreamingOutput(n, n)),
        "sum": Do(lambda ns: StreamingOutput(sum(ns))),
    }
    router = GraphRouter(
        "END", "start", SPLIT_ROUTE | {"start": "SPLIT", "JOIN": "sum", "sum": "END"}
    )
    assert call(Each(ops, router, generator_router=router), [1, 2, 3]) == (1, 2, 3, 6)


def test_streaming_needs_a_generator_router(call):
    with pytest.raises(ValueError, match="no generator_router"):
        call(chain(Do(lambda n: (n, {"streaming": True}))), 1)


def test_run_may_be_a_coroutine_or_a_generator_of_either_kind(call):
    async def double(n):
        await asyncio.sleep(0)
        return n * 2

    async def twice(n):
        for _ in range(2):
            await asyncio.sleep(0)
            yield n

    pipeline = chain(Do(lambda n: (i for i in range(n))), Do(double), Do(twice))
    assert call(pipeline, 3) == (0, 0, 2, 2, 4, 4)


def test_an_async_generator_keeps_its_context_between_chunks(call):
    variable = contextvars.ContextVar("variable", default="unset")

    async def twice(value):
        token = variable.set(value)
        for _ in range(2):
            yield variable.get()
        variable.reset(token)

    assert call(chain(Do(twice)), "set") == ("set", "set")


def test_a_plain_call_works_inside_an_event_loop():
    async def inside():
        return list(countdown()(2, streaming=True)), chain(Do(asyncio.sleep))(0, "slept")

    assert asyncio.run(inside()) == (["1!", "0!"], "slept")


class TestGenerationInAGraph:
    @pytest.fixture
    def graph(self, tiny_pipeline):
        def ask(topic, streaming=False, tokens=6):
            return {"prompt": f"About {topic}:", "max_new_tokens": tokens, "streaming": streaming}

        return chain(Do(ask), tiny_pipeline, Do(lambda out: out.generations[0].token_ids))

    def test_whole_and_streamed(self, call, graph, tiny_pipeline):
        expected = tiny_pipeline("About owls:", max_new_tokens=6).generations[0].token_ids
        assert call(graph, "owls") == expected
        chunks = call(graph, "owls", streaming=True)
        assert len(chunks) > 1
        assert [token for chunk in chunks for token in chunk] == expected

    def test_in_branches(self, call, graph):
        expected = [graph("owls"), graph("eels")]
        assert call(each(graph), ["owls", "eels"]) == expected
        chunks = call(each(graph), [{"topic": t, "streaming": True} for t in ("owls", "eels")])
        assert [token for (chunk,) in chunks for token in chunk] == expected[0] + expected[1]

    def test_closing_the_stream_ends_the_generation(self, graph, tiny_pipeline):
        def steps():
            return sum(tiny_pipeline.stats()["steps_by_batch_size"].values())

        before = steps()
        stream = graph("owls", streaming=True, tokens=4000)
        next(stream)
        stream.close()
        wait_until(lambda: tiny_pipeline.stats()["active_sequences"] == 0)
        assert steps() - before < 3999
