import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import psutil
import pytest
import yaml
from click.testing import CliRunner

from deployments.config.keys import digest_of
from deployments.server.standalone import SERVE_SWITCHES
from tests.support.models import SMOL
from tests.support.ports import free_port
from tests.support.server import (
    READY,
    ROOT,
    config_for_model,
    find_processes,
    launch,
    shipped_config,
)
from tests.support.serving import Endpoint, streamed_ids
from tests.support.waiting import wait_until
from tokenloom import Pipeline, perplexity
from tokenloom._cli import main


def run(*args, stdin=None):
    return CliRunner().invoke(main, list(map(str, args)), input=stdin, catch_exceptions=False)


@pytest.fixture
def configs(monkeypatch):
    """The configs that `tokenloom serve` would start."""
    started = []
    monkeypatch.setattr(
        "deployments.server.standalone.run_standalone", lambda config, **_: started.append(config)
    )
    return started


def test_each_command_takes_adapters(configs, tiny_llama, tiny_adapters, tmp_path):
    one, two = tiny_adapters.values()
    run("serve", tiny_llama, "--adapter", f"a={one}", "--adapter", f"b={two}")
    assert configs[0]["endpoints"][0]["kwargs"] == {"adapters": {"a": str(one), "b": str(two)}}
    for wrong in ([one], ["a=x", "--adapter", "a=y"]):
        assert "its own NAME" in run("serve", tiny_llama, "--adapter", *wrong).stderr

    (text := tmp_path / "text").write_text("some text")
    few = ["--max-new-tokens", 9]
    for command, rest in (("generate", few), ("chat", few), ("perplexity", [text])):
        models = [tiny_llama, "--adapter", one], [one], [tiny_llama]
        flagged, own, base = (run(command, *model, *rest, stdin="abc").stdout for model in models)
        assert flagged == own != base


def test_generate_continues_an_argument_or_standard_input():
    given = run("generate", SMOL, "The capital of France is", "--stop", ".")
    piped = run("generate", SMOL, "--max_new_tokens", 1, stdin="The capital of France is")
    assert given.stdout == piped.stdout == " Paris\n"
    assert "stopped by --max-new-tokens" in piped.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(
    ("name", "lines"),
    [("p.txt", ["żółw", "", "b"]), ("p.jsonl", ['{"prompt": "żółw"}', "", '"b"'])],
)
def test_a_prompts_file_as_people_save_it(
    tiny_llama, tiny_pipeline, tmp_path, name, lines, encoding
):
    (tmp_path / name).write_bytes("\r\n".join(lines).encode(encoding))
    result = run("generate", tiny_llama, "--prompts-file", tmp_path / name, "--max-new-tokens", 3)
    replies = [json.loads(line) for line in result.stdout.split("\n")[:-1]]
    expected = tiny_pipeline(["żółw", "b"], max_new_tokens=3).generations
    assert [reply["prompt"] for reply in replies] == ["żółw", "b"]
    assert [reply["text"] for reply in replies] == [generation.text for generation in expected]


def test_config_prints_what_serve_run_takes_and_no_key(tmp_path):
    shipped = shipped_config()
    args = shipped["applications"][0]["args"]
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(args | {"api_keys": ["secret"]}))
    printed = yaml.safe_load(run("config", "--config-file", tmp_path / "c.yaml").stdout)
    assert printed["applications"][0]["args"].pop("api_keys")[0].startswith("sha256:2bb80d53")
    assert printed == shipped


@pytest.mark.parametrize(
    ("text", "refused"),
    [
        ("endpoints: [{task: chat, model: a}]\nendpoints: [{task: chat, model: b}]", "line 2"),
        ("endpoints: [{task: chat, model: a, 'model': b}]", "'model' is given twice"),
        ("endpoints: [&a {task: chat, model: a}, {<<: *a, model: b}]", None),
    ],
)
def test_a_key_given_twice_is_refused_unless_it_overrides_a_merged_one(tmp_path, text, refused):
    (tmp_path / "c.yaml").write_text(text)
    result = run("config", "--config-file", tmp_path / "c.yaml")
    assert refused in result.stderr if refused else result.exit_code == 0


@pytest.mark.parametrize("file", ["scheduler.py", "operators/__init__.py"])
def test_a_users_module_that_hides_one_of_ours_is_named(tmp_path, monkeypatch, file):
    for folder in ("operators", "deployments"):  # As plain folders, they do no harm.
        (tmp_path / folder).mkdir()
    (tmp_path / file).touch()
    monkeypatch.chdir(tmp_path)
    script = subprocess.run([sys.executable, "-c", "import tokenloom"], capture_output=True)
    for errors in (script.stderr.decode(), run("serve", "m", "--task", "chat").stderr):
        assert f"{tmp_path / file} hides tokenloom's own package" in errors


def test_chat_keeps_its_history_until_a_reset():
    lines = "My name is Ada.\n\nWhat is my name?\n/reset\nWhat is my name?\n"
    result = run("chat", SMOL, "--max-new-tokens", 12, "--system", "Be brief.", stdin=lines)

    system = [{"role": "system", "content": "Be brief."}]
    first, second = ([{"role": "user", "content": t}] for t in lines.split("\n")[0:3:2])
    with Pipeline.create("chat", SMOL) as chat:
        turns = [("a", system + first), ("a", second), ("b", system + second)]
        replies = [chat(messages=m, session_ids=s, max_new_tokens=12) for s, m in turns]
    assert result.stdout == "".join(f"{reply.sequences[0]}\n" for reply in replies)
    assert replies[1].sequences != replies[2].sequences


def test_perplexity_of_a_file(tiny_llama, tmp_path):
    (tmp_path / "a.txt").write_text("Some text to score.")
    result = run("perplexity", tiny_llama, tmp_path / "a.txt", "--window", 8, "--json")
    expected = perplexity(tiny_llama, "Some text to score.", window=8)
    assert json.loads(result.stdout)["perplexity"] == expected.perplexity


def test_serve_takes_deepsparses_flags(configs, tiny_llama):
    run("serve", "--model_path", "m", "--task", "sentiment-analysis", "--num-workers", 2)
    run("serve", tiny_llama, "--num_cores", 1, "--batch_size", 4, "--precision", "float32")
    assert configs[0]["endpoints"][0]["name"] == "sentiment_analysis"
    assert configs[0]["num_workers"] == 2
    endpoint = {"name": "text_generation", "task": "text_generation", "model": str(tiny_llama)}
    endpoint |= {"batch_size": 4, "kwargs": {"precision": "float32"}}
    assert configs[1] == {"endpoints": [endpoint], "num_cores": 1}


def test_serve_names_several_models_after_themselves(configs):
    models = ["hf:org/Small@dev", "other/Small", "my models/v1.5/"]
    run("serve", *models, "--task", "chat", "--idle-timeout", 60, "--model-memory", "8GB")
    assert configs[0]["model_memory"] == "8GB"
    assert [(e["name"], e["model"], e["idle_timeout"]) for e in configs[0]["endpoints"]] == [
        (name, model, 60) for name, model in zip(["Small", "Small-2", "v1.5"], models, strict=True)
    ]
    run("serve", "m", "--task", "chat", "--alias", "gpt-4o", "--alias", "llama3:8b")
    assert configs[1]["endpoints"][0]["aliases"] == ["gpt-4o", "llama3:8b"]


def test_the_on_demand_flags_override_a_config_files(configs, tmp_path):
    (file := tmp_path / "server.yaml").write_text("endpoints: [{idle_timeout: 1}, {name: b}]")
    run("serve", "--config-file", file, "--idle-timeout", 60, "--model-memory", "8GB")
    endpoints = [{"idle_timeout": 60}, {"name": "b", "idle_timeout": 60}]
    assert configs == [{"endpoints": endpoints, "model_memory": "8GB"}]


def test_the_integration_flag_overrides_a_config_files(configs, tmp_path):
    (file := tmp_path / "server.yaml").write_text("integration: sagemaker\nendpoints: []")
    run("serve", "--config_file", file, "--integration", "local")
    assert configs[0]["integration"] == "local"


@pytest.mark.parametrize(
    ("args", "named"),
    [
        (["serve"], "Give one MODEL or more, or --config_file"),
        (["serve", "a", "b", "--alias", "c"], "--alias is for one MODEL"),
        (["serve", "--config_file", "absent.yaml"], "cannot read absent.yaml"),
        (["serve", "--config_file", ROOT / "configs/textgen.yaml"], "serve run"),
        (["serve", "zoo:a/b"], "SparseZoo"),
        (["serve", "m", "--task", "chat", "--api-key", ""], "api_keys"),
        (["build"], "Give one MODEL"),
        (["build", "model.gguf"], "GGUF"),
        (["build", "--config-file", ROOT / "configs/textgen.yaml", "--revision", "a"], "one MODEL"),
        (["cache", "--unused-days", 3], "needs --prune"),
        (["cache", "--remove", "absent"], "--remove"),
        (["generate", "/no/such/model", "a"], "existing path"),
        (["generate", SMOL, "a", "--top-p", 2], "top_p"),
        (["perplexity", SMOL, "absent.txt"], "cannot read absent.txt"),
    ],
)
def test_a_mistake_gives_its_cause_and_a_failing_status(args, named):
    result = run(*args)
    assert result.exit_code != 0
    assert named in result.stderr


@pytest.mark.parametrize(
    ("port_taken", "named"), [(True, "--port"), (False, "did you mean 'model'")]
)
def test_serve_exits_with_the_cause_if_it_cannot_start(tmp_path, port_taken, named):
    (tmp_path / "c.yaml").write_text("endpoints: [{task: chat, modle: m}]")
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1] if port_taken else free_port()
        command = ["tokenloom", "serve", "--config_file", f"{tmp_path}/c.yaml", f"--port={port}"]
        with launch(command, port) as server:
            assert server.process.wait(120) == 1
            assert named in server.log
            assert "Traceback" not in server.log


def test_after_a_build_a_deepsparse_config_is_served_without_the_hub(hub, tiny_llama, tmp_path):
    hub.publish(tiny_llama, branch="v1")
    (tmp_path / "t.jinja").write_text(template := "<{{ messages[0].content }}>")
    (tmp_path / "c.yaml").write_text(f"""
num_cores: 1
num_workers: 1
drain_timeout: 5
loggers: {{python: }}
endpoints:
  - task: text-generation
    model: hf:org/name@v1
    route: /my/model
    kwargs:
      engine_type: deepsparse
      sequence_length: 128
      max_active_sequences: 2
      chat_template: {tmp_path}/t.jinja
""")
    assert run("build", "--config-file", tmp_path / "c.yaml").exit_code == 0
    hub.stop()
    port = free_port()
    command = ["tokenloom", "serve", "--config-file", f"{tmp_path}/c.yaml", "--port", str(port)]
    command += ["--api-key", "secret", "--access-log", "json", "--hot-reload-config"]
    with launch(command, port) as server:
        server.wait_for(READY)
        post = partial(httpx.post, headers={"Authorization": "Bearer secret"}, timeout=60)
        body = {"sequences": "a", "generation_kwargs": {"max_length": 3}}
        infer = f"{server.url}/v2/models/my/model/infer"
        assert post(infer, json=body).json()["generations"][0]["finished_reason"] == "length"
        assert post(infer, json=body, headers={}).status_code == 401

        (tmp_path / "t.jinja").unlink()  # As on another node.
        body = {"model": "org/name", "messages": [{"role": "user", "content": "ab"}]}
        reply = post(f"{server.url}/v1/chat/completions", json=body | {"max_tokens": 1})
        assert reply.json()["usage"]["prompt_tokens"] == len("<ab>")
        assert "have no effect: loggers" in server.log
        assert "Building" not in server.log
        server.wait_for("on 1 threads")
        server.wait_for(reply.headers["x-request-id"])
        lines = [json.loads(line) for line in server.log.split("\n") if '"status":' in line]
        assert [line["status"] for line in lines] == [200, 401, 200]

        attach = server.log.partition("For a handle: ")[2].partition("\n")[0]
        call = ".infer.remote({'prompt': 'abc', 'max_length': 1}).result()"
        script = f"import ray; from ray import serve; {attach}{call}"
        subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
        server.wait_for('"method":"HANDLE"')
        (tmp_path / "t.jinja").write_text(template)
        check_that_a_saved_config_is_deployed(server, tmp_path / "c.yaml")
        check_that_sigterm_drains(server, Endpoint(server, "my/model", "secret"))


def check_that_a_saved_config_is_deployed(server, file):
    def replicas(name):
        return {process.pid for process in find_processes(server.process.pid, name)}

    def status_with(key):
        return Endpoint(server, "my/model", key).post({"prompt": "a", "max_length": 1}).status_code

    engines, ingress = replicas(":text-generation-0"), replicas(":ingress")
    config = file.read_text()
    file.write_text(config + "api_kyes: [second]")
    server.wait_for("the old config serves on")
    assert "did you mean 'api_keys'" in server.log
    assert (status_with("secret"), status_with("second")) == (200, 401)
    file.write_text(config + "api_keys: [second]")
    wait_until(lambda: not ingress & replicas(":ingress"), pause=0.2)
    assert (status_with("secret"), status_with("second")) == (200, 200)
    assert replicas(":text-generation-0") == engines


def check_that_sigterm_drains(server, endpoint):
    decode = psutil.Process(server.replica_pid("text-generation-0-decode"))
    decode.suspend()  # So that both are open when the signal comes.
    short = endpoint.stream(prompt="a", max_new_tokens=9, ignore_eos=True)
    endless = endpoint.stream(prompt=["b"] * 1000, max_new_tokens=120, ignore_eos=True)
    first, _ = next(short), next(endless)
    with ThreadPoolExecutor() as pool:
        survivors = pool.submit(server.stop, signal.SIGTERM)
        wait_until(lambda: endpoint.http.get(f"{server.url}/health").status_code == 503)
        assert endpoint.http.get(f"{server.url}/v2/health/live").status_code == 200
        refused = endpoint.post({"prompt": "a"})
        assert (refused.status_code, "is stopping" in refused.text) == (503, True)
        decode.resume()
        assert len(streamed_ids([first, *short])) == 9
        assert "drain_timeout (5 s)" in list(endless)[-1]["error"]["message"]
    assert (survivors.result(), server.process.returncode) == ([], 0)


def test_build_takes_a_ray_serve_config_and_opens_no_store(hub, tiny_llama, tmp_path):
    config = config_for_model(str(tiny_llama), precision="float32")
    args = config["applications"][0]["args"]
    args["endpoints"][0]["task"], args["session_store"] = "chat", str(tmp_path / "sessions")
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config))
    assert run("build", "--config-file", tmp_path / "c.yaml").exit_code == 0
    assert [entry["kind"] for entry in json.loads(run("cache", "--json").stdout)] == ["float32"]
    assert not (tmp_path / "sessions").exists()


def test_a_name_a_key_a_revision_and_a_template_reach_the_config(configs, hub, tiny_llama):
    hub.publish(tiny_llama, branch="v1")  # The task is detected there too.
    flags = ["--name", "mine", "--revision", "v1", "--chat-template", "rag"]
    flags += ["--allowed-host", "llm.example"]
    run("serve", "org/name", *flags, "--api-key", "a", "--api-key", "b", "--cors-origin", "*")
    assert (configs[0]["cors_origins"], configs[0]["allowed_hosts"]) == (["*"], ["llm.example"])
    [endpoint] = configs[0]["endpoints"]
    assert (endpoint["name"], endpoint["task"]) == ("mine", "text_generation")
    assert endpoint["kwargs"] == {"revision": "v1", "chat_template": "rag"}
    assert configs[0]["api_keys"] == [digest_of(b"a"), digest_of(b"b")]


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "configs").iterdir()))
def test_every_shipped_config_has_the_same_serve_switches(name):
    assert shipped_config(name)["controller_options"]["runtime_env"]["env_vars"] == SERVE_SWITCHES
