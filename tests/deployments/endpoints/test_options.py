"""Generation options mean the same through every API."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

import tokenloom
from tests.support.in_process import APIS, in_process
from tests.support.parrot import save_parrot

ROOT = Path(tokenloom.__file__).parents[1]
WORDS = [f" w{n:02}" for n in range(30)]
OPENAI = ("completions", "chat")


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    return save_parrot(tmp_path_factory.mktemp("parrot"), {"[count]": WORDS})


@pytest.fixture
def configured(parrot):
    return lambda **config: in_process(parrot, precision="float32", generation_config=config)


def words(count):
    return "".join(WORDS[:count])


@pytest.mark.parametrize("name", ["max_length", "max_new_tokens"])
def test_the_callers_limit_beats_the_endpoints_which_beats_the_apis(configured, name):
    with configured(**{name: 20}) as apis:
        for api in APIS:
            own = "max_tokens" if api in OPENAI else "max_new_tokens"
            assert apis.text(api, "[count]") == words(20), api
            for count in (0, 3, 25):
                assert apis.text(api, "[count]", **{own: count}) == words(count), api


def test_priority_and_tier_reach_the_scheduler_through_every_api(configured, monkeypatch):
    with configured(priority=7, max_new_tokens=1) as apis:
        scheduler = apis.pipeline._host._core.scheduler
        monkeypatch.setattr(scheduler, "submit", submit := Mock(wraps=scheduler.submit))
        for api in APIS:
            apis.text(api, "[count]")
            apis.text(api, "[count]", priority=-2, service_tier="flex")
    prompts = [call.args[1].prompts[0] for call in submit.mock_calls]
    assert [(p.priority, p.tenant.is_flex) for p in prompts] == [(7, False), (-2, True)] * len(APIS)


def test_each_api_keeps_its_own_default_limit(configured):
    with configured(top_k=5) as apis:
        assert apis.text("completions", "[count]") == words(16)
        assert apis.text("chat", "[count]") == apis.text("infer", "[count]") == words(30)


def test_the_endpoints_temperature_applies_unless_the_caller_gives_one(configured):
    with configured(temperature=100, do_sample=True, max_new_tokens=8, seed=0) as apis:
        for api in APIS:
            hot = apis.text(api, "[count]")
            assert hot == apis.text(api, "[count]", temperature=100) != words(8), api
            assert apis.text(api, "[count]", temperature=0.5) == words(8), api


@pytest.mark.parametrize("api", OPENAI)
def test_a_temperature_asks_for_sampling_on_a_greedy_endpoint(configured, api):
    with configured(do_sample=False, temperature=100, max_new_tokens=8, seed=0) as apis:
        assert apis.text(api, "[count]") == words(8)
        assert apis.text(api, "[count]", temperature=100) != words(8)


def test_the_callers_constraint_replaces_the_endpoints(configured):
    with configured(regex="a{3}") as apis:
        for api in APIS:
            assert apis.text(api, "[count]") == "aaa"
            assert apis.text(api, "[count]", choice=["b"]) == "b"


@pytest.mark.parametrize("api", OPENAI)
def test_the_endpoint_does_not_change_the_shape_of_an_openai_reply(configured, api):
    with configured(num_return_sequences=3, logprobs=2, output_scores=True) as apis:
        [choice] = apis.post(api, "[count]").json()["choices"]
        assert choice["logprobs"] is None


DECLARATION = '    only_token: int | None = option(None, "Always this token.", ge=0)\n'
SAMPLER = """\
        if options.only_token is not None:
            self._allowed = bits_of([options.only_token], vocab_size)
"""
CHECK = """
import sys
from tests.support.in_process import APIS, PATHS, in_process

with in_process(sys.argv[1], precision="float32", generation_config={"max_new_tokens": 2}) as apis:
    [[token]] = apis.pipeline.encode([" w07"])
    for api in APIS:
        assert apis.text(api, "[count]") == " w00 w01", api
        assert apis.text(api, "[count]", only_token=token) == " w07 w07", api
    paths = apis.http.get("/openapi.json").json()["paths"]
    for api, path in PATHS.items():
        assert apis.post(api, "a", only_token=-1).json()["error"]["param"] == "only_token", api
        assert "Always this token." in str(paths[path]), api
"""


def test_a_new_sampling_option_needs_only_its_declaration_and_the_sampler(parrot, tmp_path):
    for package in ("deployments", "operators", "scheduler", "tokenloom"):
        shutil.copytree(ROOT / package, tmp_path / package)
    for name, before, added in [
        ("options.py", "    temperature: ", DECLARATION),
        ("engine/draws.py", "\n    def push(", SAMPLER),
    ]:
        file = tmp_path / "operators/generation" / name
        assert file.read_text().count(before) == 1
        file.write_text(file.read_text().replace(before, added + before))
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, [tmp_path, ROOT, *sys.path]))
    }
    command = [sys.executable, "-c", CHECK, parrot]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
