import json
import logging
import math
import threading
from dataclasses import replace

import pytest
from click.testing import CliRunner

from operators.generation.settings import GenerationSettings
from operators.models.prepare import prepare_model
from tests.support.deepsparse_layout import save_deepsparse_model
from tests.support.driver import Driver
from tests.support.models import save_tiny_model
from tokenloom._benchmark import bandwidth, cases, run
from tokenloom._benchmark.steps import StepTimer
from tokenloom._benchmark.traffic import Traffic
from tokenloom._cli import main

BANDWIDTH = 1e10


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.setattr(run, "memory_bandwidth", lambda threads: BANDWIDTH)

    def invoke(model, *flags):
        arguments = map(str, ["benchmark", model, "-t", 0, "-w", 0, *flags])
        return CliRunner().invoke(main, list(arguments), catch_exceptions=False)

    return invoke


@pytest.fixture
def passes(monkeypatch):
    """The segments of each forward pass, as (length, tokens, ids of the first group's blocks)."""
    seen, timed = [], StepTimer._time

    def record(self, segments):
        seconds = timed(self, segments)
        ids = ([block.id for block in s.table.blocks[0].values()] for s in segments)
        seen.append([(s.table.length, len(s.tokens), next(ids), s.adapter) for s in segments])
        return seconds

    monkeypatch.setattr(StepTimer, "_time", record)
    return seen


def measured(report):
    return [(r["context"], r["step"], r["batch_size"]) for r in report["results"]]


def test_the_table_and_the_json_give_each_case(benchmark, tiny_llama, tmp_path):
    flags = "--context", 200, "--context", 20, "-b", 3, "-b", 1, "-x", tmp_path / "out.json"
    shown = benchmark(tiny_llama, *flags, "-ncores", 1)
    report = json.loads((tmp_path / "out.json").read_text())
    steps = ("prefill", 1), ("decode", 1), ("decode", 3)
    assert measured(report) == [(context, *step) for context in (20, 200) for step in steps]
    model = prepare_model(str(tiny_llama))
    assert (report["threads"], report["isa"]) == (1, model.isa())
    read = Traffic(model, report["chunk_tokens"]).bytes_per_token(200, [3])[1]
    last = report["results"][-1]
    assert last["bandwidth_share"] == pytest.approx(last["tokens_per_second"] * read / BANDWIDTH)
    for text in (report["cpu"], "10.0GB/s", "decode ×3", f"{last['tokens_per_second']:,.1f}"):
        assert text in shown.stdout
    assert "Measuring: 100%" in shown.stderr


def test_deepsparses_flags_work_or_are_named_in_a_warning(benchmark, tiny_llama, passes, caplog):
    flags = "-seq_len", 64, "--input_ids_length", 20, "--batch_size", 2, "-q", "--json"
    ignored = "-s", "sync", "-nstreams", 2, "-pin", "core", "--no_internal_kv_cache"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logging.getLogger("tokenloom"), "handlers", [caplog.handler])
        shown = benchmark(tiny_llama, *flags, *ignored)
    assert measured(json.loads(shown.stdout)) == [(48, "prefill", 1), (48, "decode", 2)]
    assert [segments[0][1] for segments in passes[-4:]] == [20, 20, 8, 1]
    assert "Measuring" not in shown.stderr
    assert "effect: scenario, num_streams, thread_pinning, no_internal_kv_cache\n" in caplog.text


@pytest.mark.parametrize(
    ("family", "options"),
    [("lfm2", {"layer_types": ["conv", "full_attention"]}), ("mistral", {"sliding_window": 20})],
)
def test_states_and_windows_fit_the_memory_that_is_set_aside(
    benchmark, tmp_path, monkeypatch, family, options
):
    rates = StepTimer.rates  # Without time, decode would stop after its first step.
    monkeypatch.setattr(StepTimer, "rates", lambda *args, **kwargs: rates(*args[:4], **kwargs))
    flags = "--precision", "float32", "--context", 207, "-b", 9, "--json"
    report = json.loads(benchmark(save_tiny_model(tmp_path, family, **options), *flags).stdout)
    assert measured(report) == [(207, "prefill", 1), (207, "decode", 9)]


def test_an_adapter_is_applied(benchmark, tiny_llama, tiny_adapters, passes):
    for model in ([tiny_adapters["one"]], [tiny_llama, "--adapter", tiny_adapters["one"]]):
        assert benchmark(*model, "--context", 8).exit_code == 0
    assert all(adapter for segments in passes for *_, adapter in segments)


@pytest.mark.parametrize(
    ("quirks", "decodes"),
    [({}, True), ({"tokens": 4, "columns": 40}, True), ({"cache": None}, False)],
)
def test_a_users_graph_is_measured(benchmark, tmp_path, quirks, decodes):
    checkpoint = save_tiny_model(tmp_path / "gpt2", "gpt2")
    model = save_deepsparse_model(checkpoint, tmp_path / "onnx", **quirks)
    report = json.loads(benchmark(model, "--context", 30, "-b", 3, "--json").stdout)
    assert measured(report) == [(30, "prefill", 1), (30, "decode", 3)][: 1 + decodes]
    assert report["isa"] is None
    assert all(result["bandwidth_share"] > 0 for result in report["results"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--context", 4096], "in the window of 4096; give at most 4095"),
        (["--context", 64, "--sequence-length", 64], "give at most 63"),
        (["--context", 4000, "-b", 1000], "of KV, but 1.00MB of memory is available"),
        (["--context", 0], "'--context': 0 is not in the range"),
        (["-b", 2000], "2000 is not in the range 1<=x<=1024"),
        (["-ncores", 0], "num_cores"),
        (["-x", "no/such/folder/out.json"], "--export-path: the folder no/such/folder does not"),
    ],
)
def test_a_bad_case_is_refused_before_any_step(
    benchmark, tiny_llama, passes, monkeypatch, flags, message
):
    monkeypatch.setattr(cases, "available_memory", lambda: 10**6)
    shown = benchmark(tiny_llama, *flags)
    assert shown.exit_code
    assert message in shown.stderr
    assert not passes


def test_default_contexts_give_way_to_the_window_the_memory_and_the_time(
    benchmark, tiny_llama, monkeypatch
):
    layout = prepare_model(str(tiny_llama)).cache_layout
    monkeypatch.setattr(cases, "available_memory", lambda: 2000 * layout.token_bytes)
    shown = benchmark(tiny_llama).stdout
    assert "No time was left for a context of 1024" in shown
    assert "No memory was left for a context of 4080" in shown


@pytest.mark.parametrize(
    ("tokens_per_second", "expected"),
    [(10, {128: 2}), (100, {128: 5, 1024: 2}), (400, {128: 5, 1024: 3, 4080: 2})],
)
def test_rounds_fill_the_time_and_stay_within_it(
    tiny_llama, monkeypatch, tokens_per_second, expected
):
    class Timer:
        now = 0

        def rates(self, prompt, *_):
            self.now += len(prompt) / tokens_per_second
            return [tokens_per_second]

    timer = Timer()
    monkeypatch.setattr(run, "monotonic", lambda: timer.now)
    chosen = cases.choose_cases(prepare_model(str(tiny_llama)), GenerationSettings(), (), ())
    runs = run.measure_rounds(timer, range(5000), chosen, 30)
    assert runs.keys() == expected.keys()
    assert all(len(runs[context]) >= least for context, least in expected.items())
    assert 30 - 128 / tokens_per_second <= timer.now < 30
    assert (
        len(run.measure_rounds(timer, range(5000), replace(chosen, required=[128, 4080]), 0)) == 2
    )


def test_rows_share_the_prompts_whole_pages_and_their_bytes_count_once(tiny_llama, passes):
    model = prepare_model(str(tiny_llama))
    direct = Driver(model, threads=1).direct
    StepTimer(direct, 128).rates(list(range(3, 73)), [5], steps=2)
    assert direct.pool.held_bytes == 0
    tables = [ids for _, _, ids, _ in passes[-1]]
    assert len({tuple(ids[:4]) for ids in tables}) == 1
    assert len(pages := {id for ids in tables for id in ids}) == 4 + 5

    traffic = Traffic(model, 128)
    weights = sum(constant.bytes_for(1) for constant in traffic.constants)
    page_bytes = math.prod(model.graph.cache_groups[0].block_shape)
    assert 5 * traffic.bytes_per_token(70, [5])[1] == weights + len(pages) * page_bytes


def test_only_the_chosen_experts_and_the_wanted_logits_count(tmp_path):
    options = {"num_local_experts": 8, "num_experts_per_tok": 2, "vocab_size": 512}
    model = prepare_model(str(save_tiny_model(tmp_path, "mixtral", **options)), "float32")
    constants = Traffic(model, 128).constants
    one, many = (sum(c.bytes_for(tokens) for c in constants) for tokens in (1, 1000))
    expert = 4 * 64 * (96 + 96 + 128)  # The last matrix's 96 inputs are padded.
    assert many - one == pytest.approx(2 * 6 * expert, rel=0.03)
    assert sum(c.bytes_for(1) for c in constants if c.is_for_logits) >= 4 * 64 * 512
    assert one == pytest.approx(2 * 2 * expert + 4 * 64 * (512 + 2 * 192), rel=0.05)


def test_the_bandwidth_is_the_best_trials_sum_over_the_threads(monkeypatch):
    ticks = threading.local()

    def clock():
        ticks.now = getattr(ticks, "now", 0) + 0.25
        return ticks.now

    monkeypatch.setattr(bandwidth, "perf_counter", clock)
    monkeypatch.setattr(bandwidth, "available_memory", lambda: 0)
    assert bandwidth.memory_bandwidth(3) == 3 * 2**25 / 0.25
