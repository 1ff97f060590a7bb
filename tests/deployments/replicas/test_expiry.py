"""When the router asks its store for sessions that have ended."""

import asyncio
from collections import Counter
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from deployments.replicas import router


@pytest.mark.parametrize(
    ("lifetime", "commands_at", "long_passes_at", "passes_at"),
    [
        (86400, [], [], [0, 30, 60]),
        (86400, [5, 6], [], [0, 5, 6, 36]),
        (86400, [], [30, 32], [0, 30, 32, 34]),
        (10, [], [], list(range(61))),
    ],
)
def test_an_idle_router_asks_seldom(monkeypatch, lifetime, commands_at, long_passes_at, passes_at):
    now, passes, messages = 0, [], Counter()

    async def sleep(seconds):
        nonlocal now
        now += seconds
        messages["commands"] += bool(seconds) and now in commands_at
        if now > 60:
            raise TimeoutError

    async def end_of_pass(_):
        await sleep(1 if now in long_passes_at else 0)

    monkeypatch.setattr(router, "asyncio", SimpleNamespace(sleep=sleep, wrap_future=end_of_pass))
    monkeypatch.setattr(router, "time", SimpleNamespace(monotonic=lambda: now))
    sessions = SimpleNamespace(expire=lambda: passes.append(now))
    replica = SimpleNamespace(_sessions=sessions, _messages=messages, _store=Mock())
    with pytest.raises(TimeoutError):
        asyncio.run(router.Router._expire_sessions(replica, lifetime))
    assert passes == passes_at
