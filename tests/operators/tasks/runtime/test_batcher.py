import asyncio
import contextvars
import threading
from unittest.mock import MagicMock

import numpy as np
import onnx
import pytest

from operators.graph.remote import remote_request, serving
from operators.graph.scheduling import scheduled
from operators.tasks.runtime.batcher import SHARED_CORES, Batcher
from scheduler.shares import Tenant
from tokenloom import EngineOperator, GenerationError, InvalidRequestError

LOOKUP = """<ir_version: 8, opset_import: ["" : 13]>
lookup (int64[batch, n] ids) => (float[batch, n] values) <float[3] table = {10, 11, 12}> {
    values = Gather(table, ids)
}"""


def rows(*values, width=1):
    return [{"x": np.full(width, value)} for value in values]


class HeldModel:
    """Stays in its first batch until it is released, so that later rows gather."""

    def __init__(self):
        self.batches = []
        self.entered, self.release = threading.Event(), threading.Event()

    def __call__(self, batch):
        self.entered.set()
        self.release.wait()
        self.batches.append([int(row["x"][0]) for row in batch])
        if -1 in self.batches[-1]:
            raise ArithmeticError("negative")
        return batch


@pytest.fixture
def held():
    model = HeldModel()
    batcher = Batcher(model, max_size=3, workers=1)
    batcher.submit(rows(0))
    model.entered.wait()
    yield batcher, model
    model.release.set()
    batcher.close()


def finish(model, futures):
    model.release.set()
    return [[int(row["x"][0]) for row in future.result()] for future in futures]


def test_waiting_rows_of_one_shape_share_a_batch(held):
    batcher, model = held
    futures = [batcher.submit(r) for r in (rows(1) + rows(2, width=2) + rows(3), rows(4))]
    assert finish(model, futures) == [[1, 2, 3], [4]]
    assert model.batches == [[0], [1, 3, 4], [2]]
    assert batcher.stats()["batches_by_size"] == {1: 2, 3: 1}


def test_a_small_request_does_not_wait_for_the_end_of_a_large_one(held):
    batcher, model = held
    finish(model, [batcher.submit(rows(*range(1, 10))), batcher.submit(rows(99))])
    assert model.batches[2] == [99, 4, 5]


def submit(batcher, values, owner, width=1, **options):
    with serving(Tenant(owner)), scheduled(options):
        return batcher.submit(rows(*values, width=width))


def test_keys_take_turns_by_tokens_however_many_requests_they_send(held):
    batcher, model = held
    bulk = [submit(batcher, [1] * 3, "bulk", width=4) for _ in range(5)]
    finish(model, [*bulk, submit(batcher, [2] * 15, "other")])
    assert [batch[0] for batch in model.batches[1:8]] == [1, 2, 2, 2, 2, 1, 2]


def test_a_key_with_a_row_in_every_batch_saves_up_no_turns():
    def model(batch):
        batches.append([int(row["x"][0]) for row in batch])
        if len(batches) <= 20:
            submit(batcher, [2] * (1 if len(batches) < 20 else 200), "other")
        return batch

    batches, batcher = [], Batcher(model, max_size=8, workers=1)
    submit(batcher, [1] * 400, "bulk").result()
    batcher.close()
    assert sorted(batch[0] for batch in batches[20:30]) == [1] * 5 + [2] * 5


def test_priority_orders_a_keys_rows_and_flex_ones_come_after_all(held):
    batcher, model = held
    options = {"service_tier": "flex", "priority": -9}, {"priority": 1}, {}, {"priority": -1}
    finish(model, [submit(batcher, [n, n], "key", **own) for n, own in enumerate(options, 1)])
    assert model.batches[1:] == [[4, 4, 3], [3, 2, 2], [1, 1]]


@pytest.mark.parametrize(("is_fixed", "sizes"), [(False, {1: 1, 3: 5}), (True, {16: 1})])
def test_on_shared_cores_a_batch_is_sized_by_time(monkeypatch, is_fixed, sizes):
    def model(batch):
        now[0] += 0.06 * len(batch)
        return batch

    now, cores, context = [0], MagicMock(), contextvars.copy_context()
    monkeypatch.setattr(
        "operators.tasks.runtime.batcher.time", MagicMock(perf_counter=lambda: now[0])
    )
    context.run(SHARED_CORES.set, cores)
    batcher = context.run(Batcher, model, 16, 1, is_fixed=is_fixed)
    batcher.submit(rows(*range(16))).result()
    batcher.close()
    assert batcher.stats()["batches_by_size"] == sizes
    assert cores.turn.call_count == sum(sizes.values())


def test_a_row_that_breaks_the_model_fails_only_its_request(held):
    batcher, model = held
    before, bad, after = (batcher.submit(rows(value)) for value in (1, -1, 2))
    assert finish(model, [before, after]) == [[1], [2]]
    assert isinstance(bad.exception(), ArithmeticError)


def test_cancelled_rows_do_not_run(held):
    batcher, model = held
    batcher.submit(rows(1)).cancel()
    finish(model, [batcher.submit(rows(2))])
    assert model.batches == [[0], [2]]


def test_the_engine_operator_runs_any_graph(tmp_path):
    onnx.save(onnx.parser.parse_model(LOOKUP), tmp_path / "model.onnx")
    engine = EngineOperator(tmp_path, num_streams=2)
    ids = np.array([[0, 2], [1, 1]])
    assert engine(engine_inputs=[ids]).engine_outputs[0].tolist() == [[10, 12], [11, 11]]
    assert asyncio.run(engine.run_async([ids])).engine_outputs[0].tolist() == [[10, 12], [11, 11]]
    with pytest.raises(GenerationError, match="the model failed on this input"):
        engine([ids + 5])
    with pytest.raises(InvalidRequestError, match=r"engine_inputs: .*\['ids'\]"):
        engine([ids, ids])
    with remote_request(), pytest.raises(InvalidRequestError, match="a server takes 1024"):
        engine([np.zeros((1025, 1))])
    engine.close()
