"""What a build takes, what it says, and what it leaves behind."""

import io
import os
import re
import shutil
import signal
import subprocess
import sys
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

from operators.interface.errors import ModelLoadError
from operators.models.build import builder, progress, resources, size, tables
from operators.models.info import WEIGHTS_FILE
from operators.models.prepare import prepare_model
from tests.support.driver import Driver
from tests.support.models import save_tiny_model

LARGER = {"hidden_size": 256, "intermediate_size": 1024}


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TOKENLOOM_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


def set_free_disk(monkeypatch, free):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))


def stated_need(model, precision, resource):
    with pytest.raises(ModelLoadError, match=f"MB of {resource}") as refusal:
        prepare_model(str(model), precision)
    return float(re.search(r"needs about (\S+)MB", str(refusal.value))[1]) * 1e6


def test_too_little_disk_or_memory_is_said_before_any_work(tiny_llama, cache, monkeypatch):
    monkeypatch.setattr(builder, "write_graph", lambda *_: pytest.fail("the work started"))
    monkeypatch.setattr(resources, "available_memory", lambda: 100_000)
    with pytest.raises(ModelLoadError, match=r"MB of memory, but only 100kB.*memory limit"):
        prepare_model(str(tiny_llama))
    set_free_disk(monkeypatch, size.SMALL_FILES_BYTES + 200_000)
    with pytest.raises(ModelLoadError, match=rf"disk, but {cache} has.*TOKENLOOM_CACHE.*'int8'"):
        prepare_model(str(tiny_llama), "float32")
    assert not [path for path in cache.iterdir() if path.is_dir()]


@pytest.mark.parametrize(
    ("family", "options", "precision"),
    [
        ("llama", {}, "float32"),
        ("llama", {}, "int4"),
        ("mixtral", {"num_local_experts": 4}, "int8"),
    ],
)
def test_the_stated_needs_are_near_what_a_build_takes(
    tmp_path, monkeypatch, family, options, precision
):
    model = save_tiny_model(tmp_path, family, initializer_range=0.02, **LARGER, **options)
    monkeypatch.setattr(size, "SMALL_FILES_BYTES", 500_000)
    with monkeypatch.context() as patch:
        patch.setattr(resources, "available_memory", lambda: 0)
        memory = stated_need(model, precision, "memory")
        set_free_disk(patch, 0)
        disk = stated_need(model, precision, "disk")
    folder, peak = build_with_peak(model, precision)
    assert 0.7 * disk < sum(path.stat().st_size for path in folder.rglob("*")) <= disk
    assert 0.4 * memory < peak < 1.2 * memory


def build_with_peak(model, precision):
    tracemalloc.start()
    try:
        return prepare_model(str(model), precision).folder, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_does_not_grow_with_the_layers(tmp_path):
    options = LARGER | {"initializer_range": 0.02}
    models = [save_tiny_model(tmp_path / f"{n}", num_hidden_layers=n, **options) for n in (2, 6)]
    few, many = (build_with_peak(model, "int8")[1] for model in models)
    assert many < few + 1e6  # A layer is 3.9 MB, or 1 MB when it is packed.


@pytest.mark.parametrize("precision", ["float32", "int8", "int4"])
def test_tables_written_in_slices_give_the_same_logits(tmp_path, monkeypatch, precision):
    model, logits = str(save_tiny_model(tmp_path)), []
    for tokens in (tables.SLICE_TOKENS, 64):
        monkeypatch.setattr(tables, "SLICE_TOKENS", tokens)
        monkeypatch.setenv("TOKENLOOM_CACHE", str(tmp_path / f"cache-{tokens}"))
        logits.append(Driver(prepare_model(model, precision)).in_chunks(list(range(32, 288))))
    np.testing.assert_array_equal(*logits)


def test_a_killed_build_leaves_nothing_that_a_later_start_trusts(tiny_llama, cache, monkeypatch):
    # It dies as late as it can: with the graph written and checked, before the last file.
    script = f"""
import os, signal
from operators.models import prepare
prepare._end_ids = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
prepare.prepare_model({str(tiny_llama)!r})
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    [weights] = cache.rglob(WEIGHTS_FILE)
    whole = weights.read_bytes()
    os.truncate(weights, 1000)

    rebuilt = prepare_model(str(tiny_llama)).folder / WEIGHTS_FILE
    assert list(cache.rglob(WEIGHTS_FILE)) == [rebuilt]
    assert rebuilt.read_bytes() == whole


def test_a_log_gets_whole_lines_with_the_time_left(tiny_llama, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0)
    prepare_model(str(tiny_llama))
    log = capsys.readouterr().err
    shares = re.findall(r"^Building int8: (\d+)%, \d\d:\d\d so far, \d\d:\d\d left$", log, re.M)
    first, second, last = map(int, shares)
    assert 0 < first < second < last == 100
    assert "\r" not in log


def test_a_terminal_gets_a_bar(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := io.StringIO())
    terminal.isatty = lambda: True
    with progress.progress_bar("Building", 2) as bar:
        bar.update()
    assert re.search(r"\rBuilding:  50%\|.+\| \S+ so far, \d\d:\d\d left", terminal.getvalue())
