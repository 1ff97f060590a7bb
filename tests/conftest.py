import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.isolation import isolated_environment

# Before anything imports Ray or ONNX Runtime, which read these once.
SCRATCH = Path(tempfile.mkdtemp(prefix="tokenloom-tests-"))
os.environ.update(isolated_environment(SCRATCH / "home"))
os.environ.setdefault("TOKENLOOM_CACHE", str(SCRATCH / "cache"))

# Two workers on the same cores would spin against each other, so each takes its share of them.
if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    CORES, WORKERS = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    os.sched_setaffinity(0, CORES[int(worker[2:]) % WORKERS :: WORKERS] or CORES)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a server, a browser or a compiled program go to one worker."""
    for item in items:
        folder = item.path.parent.name
        group = (
            folder
            if folder in ("openai", "kernels", "playground")
            else item.nodeid.partition("::")[0]
        )
        item.add_marker(pytest.mark.xdist_group(group))


def pytest_unconfigure():
    shutil.rmtree(SCRATCH, ignore_errors=True)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """A random Llama with a byte-level tokenizer and 4,096 positions."""
    from tests.support.models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny-llama"), max_position_embeddings=4096)


@pytest.fixture(scope="session")
def tiny_pipeline(tiny_llama):
    from tokenloom import Pipeline

    with Pipeline.create(
        "text_generation", tiny_llama, continuous_batch_sizes=[2, 4], force_max_tokens=True
    ) as pipeline:
        yield pipeline


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A mock hub and empty caches, for this process and for those that it starts."""
    from huggingface_hub import constants, hf_api

    from tests.support.hub import MockHub

    with MockHub() as mock:
        cache = str(tmp_path / "hub-cache")
        monkeypatch.setenv("TOKENLOOM_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("HF_ENDPOINT", mock.url)
        monkeypatch.setenv("HF_HUB_CACHE", cache)
        # The hub's library has read those already.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, mock.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", mock.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", cache)
        monkeypatch.setattr(hf_api.api, "endpoint", mock.url)
        yield mock


@pytest.fixture(scope="session")
def tiny_adapters(tiny_llama, tmp_path_factory):
    """Two LoRA adapters of `tiny_llama`, with different ranks and projections."""
    from tests.support.adapters import save_adapter

    folder, some = tmp_path_factory.mktemp("adapters"), ["q_proj", "v_proj", "up_proj"]
    return {
        "one": save_adapter(folder / "one", tiny_llama),
        "two": save_adapter(
            folder / "two", tiny_llama, 1, r=20, lora_alpha=20, target_modules=some
        ),
    }
