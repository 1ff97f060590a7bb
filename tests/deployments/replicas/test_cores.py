import threading
import time

import pytest

from deployments.replicas.cores import CoreLock, CoreShare, core_share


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


def test_a_lock_tells_whether_another_engine_used_the_cores(tmp_path):
    first, second = CoreLock(tmp_path / "cores"), CoreLock(tmp_path / "cores")
    assert first.__enter__() == 0
    threading.Timer(0.2, first.__exit__).start()
    with second as waited:
        assert waited > 0


def test_two_busy_engines_never_overlap_and_both_progress(tmp_path):
    log, start = [], threading.Barrier(2)

    def work(who):
        turns = CoreLock(tmp_path / "cores")
        start.wait()
        for _ in range(20):
            with turns:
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
