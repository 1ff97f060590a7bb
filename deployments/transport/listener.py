"""The router's end of its peers' connections."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable
from typing import Any, Protocol

from deployments.transport.message_stream import (
    HEARTBEAT_SECONDS,
    SILENCE_SECONDS,
    Address,
    Goodbye,
    MessageStream,
)


class Handler(Protocol):
    def connected(self, peer: str, introduction: Any) -> None: ...

    def received(self, peer: str, message: Any) -> None: ...

    def disconnected(self, peer: str, *, crashed: bool) -> None: ...


class Listener:
    def __init__(self, handler: Handler, clock: Callable[[], float] = time.monotonic) -> None:
        self.peers: dict[str, MessageStream] = {}
        self._handler, self._clock = handler, clock
        self._secret = secrets.token_bytes(32)
        self._last_heard: dict[str, float] = {}
        self._last_check = clock()

    async def start(self, host: str) -> Address:
        self._server = await asyncio.start_server(self._accept, host, 0)
        return Address(host, self._server.sockets[0].getsockname()[1], self._secret)

    def drop_silent_peers(self) -> None:
        """Call it at least once a heartbeat. A peer that hangs, or is cut off, closes nothing."""
        now = self._clock()
        if now - self._last_check > 3 * HEARTBEAT_SECONDS:  # It is the router that stood still.
            self._last_heard = dict.fromkeys(self._last_heard, now)
        self._last_check = now
        for peer, last_heard in self._last_heard.items():
            if now - last_heard >= SILENCE_SECONDS:
                self.peers[peer].close()

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        stream = MessageStream(reader, writer)
        with contextlib.closing(stream), contextlib.suppress(EOFError, OSError):
            async with asyncio.timeout(SILENCE_SECONDS):
                given = await reader.readexactly(len(self._secret))
                if not secrets.compare_digest(given, self._secret):
                    return
                introduction = await stream.receive()
            await self._serve(secrets.token_hex(8), stream, introduction)

    async def _serve(self, peer: str, stream: MessageStream, introduction: Any) -> None:
        self.peers[peer], self._last_heard[peer] = stream, self._clock()
        stream.send(None)  # Confirms the connection.
        self._handler.connected(peer, introduction)
        crashed = True
        try:
            while not isinstance(message := await stream.receive(), Goodbye):
                self._last_heard[peer] = self._clock()
                if message:
                    self._handler.received(peer, message)
            crashed = False
        finally:
            del self.peers[peer], self._last_heard[peer]
            self._handler.disconnected(peer, crashed=crashed)
