"""What gives an endpoint a new version, and so new replicas in a deploy."""

import itertools
import shutil
import sys

import pytest

from deployments.config.versions import version_of
from operators.models.pins import Pins
from operators.tasks import registry
from tests.support.models import save_tiny_model
from tokenloom import LinearRouter, Operator, Pipeline, build_app


def version(model, server=None, **endpoint):
    endpoints = [{"task": "chat", "model": str(model), **endpoint}]
    _, [plan] = build_app({"endpoints": endpoints, **(server or {})})._bound_deployment.init_args
    return plan.label.version


def test_it_follows_the_settings_and_the_models_files_and_nothing_else(tiny_llama, tmp_path):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    first = version(model)  # This builds the model, and the others find it built.
    assert version(model, {"api_keys": ["a"], "request_timeout": 9}, aliases=["b"]) == first
    assert version(model, kwargs={"speculation": True}, route="/c") == first
    on_demand = version(model, idle_timeout=1)
    assert version(model, {"model_memory": "9GB"}) == on_demand

    (template := tmp_path / "template.jinja").write_text("{{ messages[0].content }}")
    changed = [version(model, kwargs={"chat_template": str(template)})]
    template.write_text("{{ messages[-1].content }}")
    changed += [version(model, kwargs={"chat_template": str(template)})]
    changed += [version(model, {"num_cores": 1}), version(model, task="text_generation")]
    changed += [version(save_tiny_model(model, num_hidden_layers=1))]
    assert len({first, on_demand, *changed}) == 7


def test_it_follows_a_hub_branch(hub, tiny_llama):
    hub.publish(tiny_llama)
    first = version("org/name@main")
    assert version("org/name@main") == first
    hub.publish(tiny_llama)
    assert version("org/name@main") != first


def test_it_follows_the_source_of_a_users_task(tmp_path, monkeypatch):
    (file := tmp_path / "own.py").write_text("first")
    monkeypatch.setitem(sys.modules, "own", type("Module", (), {"__file__": str(file)}))
    own, in_script = ([type("Task", (), {"__module__": name})] for name in ("own", "__main__"))
    first = version_of({}, Pins(), own)
    assert version_of({}, Pins(), own) == first
    file.write_text("second")
    assert version_of({}, Pins(), own) != first
    assert version_of({}, Pins(), in_script) != version_of({}, Pins(), in_script)


class Echo(Operator):
    def run(self, inp):
        return inp


class Reader(Pipeline):
    def __init__(self, model_path, **others):
        super().__init__([Echo()], LinearRouter(1))


@pytest.fixture
def own_task(monkeypatch):
    monkeypatch.setitem(registry._registered, "reader", registry.Task("reader", Reader))
    return "reader"


def test_it_follows_the_files_that_a_task_reads_itself(own_task, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    names = [
        "model/parts/weights",
        "names [1].json",
        "other",
        "model/.git/a",
        "model/__pycache__/a",
    ]
    files = [tmp_path / name for name in names]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
    kwargs = {"names": str(files[1]), "folder": str(tmp_path), "a": "a" * 999, "b": "~b", "c": "\0"}
    found = [version("~/model", task=own_task, kwargs=kwargs)]
    for text, file in itertools.product("12", files):
        file.write_text(text)
        found.append(version("~/model", task=own_task, kwargs=kwargs))
    assert [a != b for a, b in itertools.pairwise(found)] == [True, True, False, False, False] * 2

    files[0].write_bytes(bytes(2000))
    with pytest.raises(ValueError, match="the model's files take 2000"):
        version("~/model", {"model_memory": "1kB"}, task=own_task)


def test_aliases_are_refused_for_a_task_that_no_request_names(own_task):
    with pytest.raises(ValueError, match="aliases: no request names"):
        version("m", task=own_task, aliases=["other"])


@pytest.mark.parametrize(
    ("server", "endpoint", "named"),
    [
        ({"model_memory": "1kB"}, {}, "model_memory: is 1000 bytes, but the model's files take"),
        ({}, {"aliases": ["chat-0"]}, "aliases: 'chat-0' already names an endpoint"),
        ({}, {"idle_timeout": 0}, "idle_timeout"),
    ],
)
def test_a_bad_setting_is_refused_at_the_start(tiny_llama, server, endpoint, named):
    with pytest.raises(ValueError, match=named):
        version(tiny_llama, server, **endpoint)
