"""A chat turn's channel, with the router lost at each point. Router cores stand in for it."""

import asyncio
from unittest.mock import MagicMock, Mock

import pytest

from deployments.endpoints.admission import Admission
from deployments.endpoints.request_channel import RemoteChannel
from operators.interface.errors import UnavailableError
from scheduler.cache.layers import CacheLayout, FullAttention
from scheduler.limits import Limits
from scheduler.messages import (
    Commit,
    History,
    OpenTurn,
    Options,
    Prompt,
    Request,
    SequenceId,
    TurnStored,
    Update,
)
from scheduler.router.core import RouterCore
from scheduler.router.scheduler import Scheduler
from scheduler.shares import NO_KEY
from tests.support.stores import instant_store, turn


class Client:
    is_connected = True

    def __init__(self):
        self.listeners, self.store, self.answers = {}, instant_store(), True
        self.lose_router()

    def lose_router(self):
        scheduler = Scheduler(Limits((1,), 64, CacheLayout((FullAttention(16),)), 64))
        self.core, self.answers = RouterCore(scheduler, self.store, Mock()), True
        for listener in self.listeners.values():
            listener(None)

    async def wait_until_connected(self):
        pass

    def send(self, command):
        self.core.command("client", command)
        for event in self.core.take_events().get("client", ()):
            if self.answers:
                self.listeners[event.request]([event])


async def generated_turn(client):
    channel = RemoteChannel(
        client, None, Admission(Mock(request_timeout=60, max_queued_requests=1)), MagicMock()
    )
    await channel.open(NO_KEY)
    channel.send(OpenTurn(channel.request_id, ("s",)))
    await channel.receive()
    channel.send(Request(channel.request_id, (Prompt((5,), 0, session="s"),), 1, Options(1)))
    last = Update(SequenceId(channel.request_id, 0, 0), 9, "", "stop")
    client.core.sessions.observe(last)
    client.listeners[channel.request_id]([last])
    await channel.receive()
    return channel


@pytest.mark.parametrize("stored_before_the_loss", [False, True])
def test_a_turn_is_stored_once_whenever_the_router_is_lost(stored_before_the_loss):
    async def run(client):
        channel = await generated_turn(client)
        if stored_before_the_loss:
            client.answers = False
            channel.send(Commit(channel.request_id))
            client.lose_router()
        else:
            client.lose_router()
            channel.send(Commit(channel.request_id))
        assert await channel.receive() == [TurnStored(channel.request_id)]

    client = Client()
    asyncio.run(run(client))
    assert client.store.history("s").result() == History((5, 9))
    assert client.core.sessions.requests_of("client") == []


def test_a_turn_whose_session_changed_meanwhile_fails():
    async def run(client):
        channel = await generated_turn(client)
        client.lose_router()
        turn(client.store, s=History((1, 2)))
        channel.send(Commit(channel.request_id))
        await channel.receive()

    with pytest.raises(UnavailableError, match="session has changed"):
        asyncio.run(run(Client()))
