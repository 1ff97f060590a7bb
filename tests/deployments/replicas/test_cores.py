import threading
import time

import pytest

from deployments.replicas.cores import CoreLock, CoreShare, Split, Turn, core_share, split_for


@pytest.mark.parametrize(
    ("available", "reserved", "expected"),
    [
        (2, 0, CoreShare(2, "shared")),
        (2, 0.5, CoreShare(2, "shared")),
        (16, 0, CoreShare(8, "decode")),
        (16, 6, CoreShare(6, None)),
        (4, 6, CoreShare(4, None)),
    ],
)
def test_threads_follow_the_cores(available, reserved, expected):
    assert core_share("decode", available, reserved) == expected


def test_only_prefill_with_a_short_backlog_asks_to_split_the_cores():
    assert split_for("prefill", 256) is Split.ALWAYS
    assert split_for("prefill", 257) is Split.NEVER
    assert split_for("decode", 0) is Split.IF_OFFERED


def turn_beside(lock, other_turn, split):
    """The turn that `lock` gets while another's lasts for a moment, and whether they overlap."""
    ended = threading.Event()

    def end():
        ended.set()
        other_turn.__exit__(None, None, None)

    timer = threading.Timer(0.3, end)
    timer.start()
    turn = lock.turn(split)
    taken, overlapped = turn.__enter__(), not ended.is_set()
    timer.join()
    return turn, taken, overlapped


@pytest.mark.parametrize("split", Split)
def test_an_engine_alone_has_all_cores(tmp_path, split):
    with CoreLock(tmp_path / "cores").turn(split) as turn:
        assert turn == Turn(is_half=False, others_seconds=0)


def test_engines_move_from_turns_to_halves_and_back(tmp_path):
    prefill, decode = CoreLock(tmp_path / "cores"), CoreLock(tmp_path / "cores")
    running = prefill.turn(Split.NEVER)
    running.__enter__()
    for lock, split, is_half, overlaps in [
        (decode, Split.IF_OFFERED, False, False),
        (prefill, Split.ALWAYS, True, False),
        (decode, Split.IF_OFFERED, True, True),
        (prefill, Split.ALWAYS, True, True),
        (decode, Split.IF_OFFERED, True, True),
        (prefill, Split.NEVER, False, False),
    ]:
        running, turn, overlapped = turn_beside(lock, running, split)
        assert (turn.is_half, overlapped) == (is_half, overlaps)
        assert (turn.others_seconds > 0) == (not is_half)
    running.__exit__(None, None, None)


def test_two_busy_engines_never_overlap_and_both_progress(tmp_path):
    log, start = [], threading.Barrier(2)

    def work(who):
        lock = CoreLock(tmp_path / "cores")
        start.wait()
        for _ in range(20):
            with lock.turn(Split.NEVER):
                log.append(who)
                time.sleep(0.01)
                log.append(who)

    threads = [threading.Thread(target=work, args=(who,)) for who in "ab"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert log[::2] == log[1::2]
    assert "".join(log[::2]).count("ab") >= 10
