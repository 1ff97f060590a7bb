"""The examples of the API page work, on servers with different models."""

from unittest.mock import AsyncMock, patch

import httpx
import pytest
from fastapi.testclient import TestClient

from deployments.config.server import ServerConfig
from deployments.server.routes import build_routes
from operators.tasks.registry import BUILT_IN
from tests.operators.tasks.checkpoints import MINILM_ONNX, NER, RERANKER, RESNET, SQUAD, SST2
from tests.support.in_process import in_process
from tests.support.models import save_tiny_model
from tests.support.openapi import run_examples
from tokenloom import Pipeline

MODELS = {
    "text_classification": SST2,
    "question_answering": SQUAD,
    "token_classification": NER,
    "image_classification": RESNET,
    "embeddings": MINILM_ONNX,
    "rerank": RERANKER,
    "transformers_embedding_extraction": MINILM_ONNX,
}


@pytest.fixture
def no_metrics():
    with patch("deployments.server.routes.scrape", AsyncMock(return_value=b"")):
        yield


def test_every_example_works_for_each_model_that_serves_its_route(server):
    with httpx.Client(base_url=server.url, timeout=120) as http:
        tried = run_examples(http)
        assert "description" not in http.get("/openapi.json").json()["info"]
    assert tried["POST /v1/chat/completions"] == tried["POST /tokenize"] == ["smol", "parrot"]
    assert (tried["POST /v1/embeddings"], tried["POST /v1/rerank"]) == (["minilm"], ["reranker"])
    assert tried["GET /v1/models/{model}"] == ["smol", "parrot", "minilm", "reranker"]
    assert "DELETE /v2/models/smol/sessions/{session_id}" in tried


@pytest.mark.usefixtures("no_metrics")
def test_routes_that_no_model_serves_are_left_out_and_named(tmp_path):
    with in_process(save_tiny_model(tmp_path)) as apis:  # It has no chat template.
        apis.endpoint.ready = AsyncMock(return_value=True)
        apis.endpoint.stats = apis.endpoint.metadata = AsyncMock(return_value={})
        tried = run_examples(apis.http)
        note = apis.http.get("/openapi.json").json()["info"]["description"]
        assert "no chat template" in apis.post("chat", "Hello").json()["error"]["message"]
    assert tried["POST /v1/completions"] == ["m"]
    for route in ("POST /v1/chat/completions", "POST /v1/messages", "POST /v1/embeddings"):
        assert route not in tried
        assert f"`{route}`" in note


@pytest.mark.usefixtures("no_metrics")
@pytest.mark.parametrize(
    "task",  # embedding_extraction takes the input of another task.
    [task.name for task in BUILT_IN if not task.generates and task.name != "embedding_extraction"],
)
def test_every_tasks_example_works_also_on_sagemakers_route(task):
    config = ServerConfig(endpoints=[{"task": task, "name": "m"}], integration="sagemaker")
    with Pipeline.create(task, MODELS[task]) as pipeline:
        endpoint = AsyncMock(
            input_schema=pipeline.input_schema,
            output_schema=pipeline.output_schema,
            infer=lambda body: pipeline.run_async(pipeline.input_schema.model_validate(body)),
            stats=AsyncMock(return_value={}),
            metadata=AsyncMock(return_value=pipeline.metadata()),
        )
        with TestClient(build_routes(config, {"m": endpoint})) as http:
            assert "POST /invocations" in run_examples(http)
