"""The locks between real processes."""

import fcntl
import json
import subprocess
import sys
import time
from collections import Counter
from functools import partial

import pytest

from deployments.replicas.core_lock import CoreLock, Turn
from tests.support.waiting import wait_until

# Each line of input takes a turn and prints it, or ends the turn that is running.
ENGINE = """
import json, sys
from deployments.replicas.core_lock import CoreLock
lock = CoreLock(sys.argv[1], sys.argv[2])
for line in sys.stdin:
    with lock.turn(splits=sys.argv[3] == "True") as turn:
        print(json.dumps(turn), flush=True)
        sys.stdin.readline()
"""
# Takes turns while the file cores.go exists, and logs when it enters and leaves each half.
BUSY_ENGINE = """
import os, sys, time
from deployments.replicas.core_lock import CoreLock
lock = CoreLock(sys.argv[1], sys.argv[2])
log = os.open(sys.argv[1] + ".log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
while os.path.exists(sys.argv[1] + ".go"):
    with lock.turn(splits=sys.argv[3] == "True") as turn:
        halves = (0, 1) if turn.half is None else (turn.half,)
        lines = "".join(f"{half} {os.getpid()}\\n" for half in halves).encode()
        os.write(log, lines)
        time.sleep(0.002)
        os.write(log, lines)
"""


@pytest.fixture
def start(tmp_path):
    engines = []

    def start(stage, splits, script=ENGINE):
        command = [sys.executable, "-c", script, tmp_path / "cores", stage, str(splits)]
        engines.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        return engines[-1]

    yield start
    for engine in engines:
        engine.kill()
        engine.communicate()


def tell(engine):
    engine.stdin.write(b"\n")
    engine.stdin.flush()


def turn_of(engine):
    return Turn(*json.loads(engine.stdout.readline()))


def wait_at_gate(folder, half):
    def is_held():
        with (folder / f"cores-{half}.gate").open("a") as gate:
            try:
                fcntl.flock(gate, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    wait_until(is_held)
    time.sleep(0.05)  # An engine also holds the gate for a moment while it only tries the lock.
    wait_until(is_held)


def test_a_stage_gets_its_half_back_after_one_step_and_a_dead_one_lends_it(start, tmp_path):
    decode, prefill = CoreLock(tmp_path / "cores", "decode"), start("prefill", True)
    with decode.turn(splits=True) as turn:
        assert turn == Turn(None, 0)
        tell(prefill)
        wait_at_gate(tmp_path, 1)
    assert turn_of(prefill) == Turn(1)
    for _ in range(3):  # All of these run beside prefill's one step.
        with decode.turn(splits=True) as turn:
            assert turn == Turn(0)
    prefill.kill()
    prefill.wait()
    with decode.turn(splits=True) as turn:
        assert turn == Turn(None, 0)


def test_an_engine_that_waits_for_all_cores_is_next_and_learns_how_long_it_waited(start, tmp_path):
    decode, prefill = start("decode", True), start("prefill", False)
    tell(decode)
    assert turn_of(decode) == Turn(None, 0)
    for running, waiting in [(decode, prefill), (prefill, decode)] * 2:
        tell(waiting)
        wait_at_gate(tmp_path, 0)
        tell(running)
        half, others_seconds = turn_of(waiting)
        assert half is None
        assert others_seconds > 0


@pytest.mark.parametrize(
    "kinds",
    [
        [("decode", True)] * 3,
        [("decode", True), ("decode", True), ("prefill", True), ("prefill", False)],
    ],
)
def test_busy_engines_never_share_a_half_and_none_starves(start, tmp_path, kinds):
    go, log = tmp_path / "cores.go", tmp_path / "cores.log"
    for file in (go, log):
        file.touch()
    engines = [start(*kind, BUSY_ENGINE) for kind in kinds]

    def has_each_logged(lines, start):
        counts = Counter(log.read_text()[start:].split())
        return all(counts[str(engine.pid)] >= lines for engine in engines)

    wait_until(lambda: has_each_logged(1, 0))
    wait_until(partial(has_each_logged, 60, log.stat().st_size))
    go.unlink()
    assert [engine.wait(60) for engine in engines] == [0] * len(kinds)
    entries = [line.split() for line in log.read_text().splitlines()]
    for half in "01":
        holders = [pid for own, pid in entries if own == half]
        assert holders[::2] == holders[1::2]
