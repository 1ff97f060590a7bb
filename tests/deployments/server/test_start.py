import subprocess
import sys
from unittest.mock import MagicMock, Mock

import pytest
from safetensors.numpy import save_file

from deployments.config.server import ServerConfig
from operators.models.pins import pinning
from operators.models.source import pin
from tests.support.server import serve_run, shipped_config
from tokenloom import build_app

ENDPOINT = {"task": "text_generation", "model": "unused"}


@pytest.mark.parametrize(
    ("args", "named"),
    [
        ({}, "endpoints: Field required"),
        ({"endpoint": []}, "did you mean 'endpoints'"),
        ({"endpoints": [ENDPOINT | {"task": "text_generaton"}]}, "did you mean 'text_generation'"),
        ({"endpoints": [ENDPOINT | {"kwargs": {"precison": 1}}]}, "did you mean 'precision'"),
        ({"endpoints": [ENDPOINT | {"name": "a"}] * 2}, "2 endpoints have the name 'a'"),
        ({"endpoints": [ENDPOINT | {"route": "/a"}] * 2}, "2 endpoints have the route"),
        ({"endpoints": [ENDPOINT], "version": 2}, "version"),
    ],
)
def test_a_wrong_config_names_its_fault(args, named):
    with pytest.raises(ValueError, match=named):
        build_app(args)


def test_a_model_that_fails_to_load_gives_one_readable_error(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mamba"}')
    save_file({}, tmp_path / "model.safetensors")
    config = shipped_config()
    config["applications"][0]["args"]["endpoints"][0]["model"] = str(tmp_path)
    with serve_run(config, wait_for="tokenloom cannot start") as server:
        server.stop()
        assert server.log.count("model_type 'mamba'") == 1
        assert "Traceback" not in server.log


def test_replicas_are_given_the_one_commit_that_the_server_resolved(hub, tiny_llama, monkeypatch):
    # The task's model is never loaded, since only its name matters here.
    def create(task, model_path, revision, **_):
        resolved.append(pin(model_path, revision))
        return MagicMock()

    resolved = []
    monkeypatch.setattr("deployments.endpoints.task.Pipeline", Mock(create=create))
    pinned = f"hf:org/name@{hub.publish(tiny_llama, branch='dev')}"
    kwargs = {"revision": "dev", "draft_model": "org/name@dev"}
    endpoints = [
        {"task": "chat", "model": "org/name", "kwargs": kwargs},
        {"task": "embeddings", "model": "org/name", "kwargs": {"revision": "dev"}},
    ]

    def arguments(application):
        return application._bound_deployment.init_args

    _, [(*_, chat), (*_, embeddings)] = arguments(build_app({"endpoints": endpoints}))
    assert hub.asked("revision") == ["dev"]
    assert arguments(chat["tokenizer"])[0] == pinned
    for _, model, settings, *_ in map(arguments, chat["engines"]):
        assert (model, settings.draft_model, settings.revision) == (pinned, pinned, None)
    hub.publish(tiny_llama, branch="dev")  # The branch moves on before a replica starts.
    _, task, given, _, pins = arguments(embeddings["replicas"])
    with pinning(pins):
        create(task, **given)
    assert resolved == [pinned] * 2


def test_the_config_that_is_shown_has_no_secrets():
    store = {"session_store": "redis://:secret@127.0.0.1"}
    args = {"endpoints": [ENDPOINT | {"kwargs": store}], "api_keys": ["secret"], **store}
    assert "secret" not in str(ServerConfig(**args).model_dump())


def test_no_replica_imports_what_only_a_build_needs():
    slow = "{'ml_dtypes', 'onnx', 'torch', 'transformers'}"
    modules = "deployments.server.app, operators.models.onnx.paged, tokenloom._cli"
    script = f"import sys, {modules}; print({slow} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
