from collections import Counter

import pytest

from scheduler.messages import Frame
from scheduler.outbox import FrameOutbox


def test_a_first_or_last_token_is_due_at_once():
    outbox = FrameOutbox()
    assert outbox.due_in(0.0) is None
    outbox.add(Frame(), now=0.0)
    outbox.add(Frame(urgent=True), now=0.01)
    assert outbox.due_in(0.01) == 0


def test_other_tokens_wait_at_most_50_ms_and_leave_as_one_frame():
    outbox = FrameOutbox()
    for step in range(4):
        frame = Frame([step], tokens_processed=2, steps_by_batch_size=Counter({2: 1}))
        outbox.add(frame, now=1 + step / 100)
    assert outbox.due_in(1.03) == pytest.approx(0.02)
    assert outbox.due_in(1.06) == 0
    assert outbox.take() == Frame([0, 1, 2, 3], [], 8, Counter({2: 4}))
    assert outbox.take() is None
