import asyncio
import threading

import numpy as np
import onnx
import pytest

from operators.graph.remote import remote_request
from operators.tasks.runtime.batcher import Batcher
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
