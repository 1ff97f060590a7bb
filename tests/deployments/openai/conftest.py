"""One server for all the clients: a real model, a parrot, an embedder and a reranker."""

import openai
import pytest

from tests.operators.tasks.checkpoints import MINILM_ONNX, RERANKER
from tests.support.models import SMOL
from tests.support.monitoring import span_collector
from tests.support.parrot import save_parrot
from tests.support.ports import free_port
from tests.support.server import serve_run, shipped_config

SCRIPTS = {
    "[two calls]": [
        "Let me see.\n<tool",
        '_call>\n{"name": "add",',
        ' "arguments": {"a"',
        ': 1, "b": 2}}\n</tool_call>',
        '\n<tool_call>\n{"name": "mul", "arguments": {"a": 3,',
        ' "b": 4}}\n</tool_call>',
    ],
    "[llama call]": ['{"name": "add", "parameters":', ' {"a": 5, "b": 6}}'],
    "[answer]": ["It is", " three."],
    "[stop]": ["r-e-d", " EN", "D!x"],
    "[ponder]": ["<think>", "Two and", " <two>.", "</think>", "So it is 4."],
    "[markup]": ["<img src=nowhere>", "<b>bold</b>", " &amp;"],
}


@pytest.fixture(scope="package")
def metrics_port():
    return free_port()


@pytest.fixture(scope="package")
def collector():
    with span_collector() as url_and_spans:
        yield url_and_spans


@pytest.fixture(scope="package")
def spans(collector):
    return collector[1]


@pytest.fixture(scope="package")
def server(tmp_path_factory, metrics_port, collector):
    parrot = str(save_parrot(tmp_path_factory.mktemp("parrot"), SCRIPTS))
    small = {"precision": "float32", "sequence_length": 1024}
    config = shipped_config()
    config["applications"][0]["args"]["endpoints"] = [
        {"task": "embeddings", "name": "minilm", "model": MINILM_ONNX},
        {"task": "rerank", "name": "reranker", "model": RERANKER},
        {
            "task": "chat",
            "name": "smol",
            "model": f"hf:{SMOL}",
            "kwargs": {"continuous_batch_sizes": [2, 4]},
        },
        {"task": "text_generation", "name": "parrot", "model": parrot, "kwargs": small},
    ]
    tracing = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector[0], "OTEL_BSP_SCHEDULE_DELAY": "500"}
    # A replica with variables of its own is not forked, so only the one that needs them has them.
    options = {"num_cpus": 0, "runtime_env": {"env_vars": tracing}}
    config["applications"][0]["deployments"] = [{"name": "ingress", "ray_actor_options": options}]
    with serve_run(config, flags=["--metrics-export-port", str(metrics_port)]) as running:
        yield running


@pytest.fixture(scope="package")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as sdk:
        yield sdk
