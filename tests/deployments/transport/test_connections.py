"""A listener and its peers, over real sockets."""

import asyncio
from unittest.mock import AsyncMock, Mock, call

import numpy as np

from deployments.transport import router_connection
from deployments.transport.listener import Listener
from deployments.transport.message_stream import SILENCE_SECONDS, MessageStream
from deployments.transport.router_connection import RouterConnection


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


async def connected(clock=lambda: 0.0):
    handler, queued = Mock(), []
    listener = Listener(handler, clock)
    router = Mock(address=Mock(remote=AsyncMock(return_value=await listener.start("127.0.0.1"))))
    peer = Mock(
        due_in=lambda: 0 if queued else None,
        take_message=lambda: queued.pop(0) if queued else None,
        receive=AsyncMock(),
        queued=queued,
    )
    connection = RouterConnection(router, peer, "hello")
    await connection.connected.wait()
    return listener, handler, peer, connection


def test_messages_keep_their_order_both_ways_and_a_stop_is_no_crash():
    async def run():
        listener, handler, peer, connection = await connected()
        [(name, stream)], messages = listener.peers.items(), ["a", b"b" * 20_000_000, "c"]
        peer.queued += messages
        connection.notify()
        for message in messages:
            stream.send(message)
        await until(lambda: peer.receive.await_count == handler.received.call_count == 3)
        await connection.close()
        await until(lambda: handler.disconnected.called)
        assert peer.receive.await_args_list == [call(message) for message in messages]
        assert handler.mock_calls == [
            call.connected(name, "hello"),
            *(call.received(name, message) for message in messages),
            call.disconnected(name, crashed=False),
        ]

    asyncio.run(run())


def test_large_and_small_arrays_arrive_whole_and_in_their_places():
    values = np.random.default_rng(0).random((600, 1000), np.float32)
    arrays = [values, values[0], values.T, values[:0], values[::2, ::2], values[300:]]

    async def run():
        listener, _, peer, connection = await connected()
        [stream] = listener.peers.values()
        stream.send(arrays)
        stream.send("next")
        await until(lambda: peer.receive.await_count == 2)
        await connection.close()
        return [each.args[0] for each in peer.receive.await_args_list]

    np.testing.assert_equal(asyncio.run(run()), [arrays, "next"])


def test_a_silent_peer_is_dropped_and_comes_back_unless_the_router_stood_still():
    async def run():
        now = [0.0]
        listener, handler, peer, connection = await connected(lambda: now[0])
        [name] = listener.peers
        now[0] += 60
        listener.drop_silent_peers()
        await asyncio.sleep(0.05)
        assert not handler.disconnected.called
        for _ in range(int(SILENCE_SECONDS)):
            now[0] += 1
            listener.drop_silent_peers()
        await until(lambda: handler.connected.call_count == 2)
        handler.disconnected.assert_called_once_with(name, crashed=True)
        peer.reset.assert_called_once()
        await connection.close()

    asyncio.run(run())


def test_nothing_is_read_from_a_peer_without_the_secret():
    async def run():
        host, port, secret = await Listener(handler := Mock()).start("127.0.0.1")
        reader, writer = await asyncio.open_connection(host, port)
        writer.write(bytes(len(secret)))
        MessageStream(reader, writer).send("hello")
        [reply] = await asyncio.gather(reader.read(), return_exceptions=True)
        assert reply == b"" or isinstance(reply, ConnectionResetError)
        assert not handler.mock_calls

    asyncio.run(run())


def test_a_peer_that_cannot_reach_its_router_says_why(monkeypatch):
    monkeypatch.setattr(router_connection, "logger", logger := Mock())
    monkeypatch.setattr(router_connection, "_WARN_EVERY_SECONDS", 0.1)

    async def run():
        router = Mock(address=Mock(remote=AsyncMock(side_effect=OSError("no route"))))
        connection = RouterConnection(router, Mock())
        await until(lambda: logger.warning.called)
        await connection.close()

    asyncio.run(run())
    assert "no route" in str(logger.warning.call_args)


def test_a_peer_leaves_a_router_that_has_gone_silent(monkeypatch):
    monkeypatch.setattr(router_connection, "_HUNG_SECONDS", 0.1)

    async def run():
        _, handler, peer, connection = await connected()
        await until(lambda: handler.connected.call_count == 2)
        assert peer.reset.called
        await connection.close()

    asyncio.run(run())
