"""Pickled messages over one TCP connection, at a small part of the cost of a Serve call."""

import asyncio
import pickle
from typing import Any, NamedTuple

HEARTBEAT_SECONDS = 1.0
# After this long without a message, the router treats a peer as dead, and its work is redone.
SILENCE_SECONDS = 8.0
_LENGTH_BYTES = 8


class Address(NamedTuple):
    """Unpickling runs code, so the router reads no message until it has been sent the secret.
    Only a caller that Ray lets reach the router can learn that."""

    host: str
    port: int
    secret: bytes


class Goodbye:
    """The last message of a peer that is stopped. Without it, a closed connection is a crash."""


class MessageStream:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    def send(self, message: object) -> None:
        if not self._writer.is_closing():
            data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
            self._writer.writelines([len(data).to_bytes(_LENGTH_BYTES), data])

    async def receive(self) -> Any:
        """Raises EOFError or OSError once the connection has ended."""
        length = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
        return pickle.loads(await self._reader.readexactly(length))

    async def drain(self) -> None:
        await self._writer.drain()

    def close(self) -> None:
        """What the operating system has not taken yet is dropped: the other end may be stuck."""
        self._writer.transport.abort()
