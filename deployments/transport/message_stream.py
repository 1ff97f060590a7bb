"""Pickled messages over one TCP connection, at a small part of the cost of a Serve call."""

import asyncio
import pickle
from typing import Any, NamedTuple

import numpy as np

HEARTBEAT_SECONDS = 1.0
# After this long without a message, the router treats a peer as dead, and its work is redone.
SILENCE_SECONDS = 8.0
_LENGTH_BYTES = 8
_LARGE_BYTES = 2**16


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
        """Large arrays go first, each under a negative length. Copying them into the pickle and
        out again would hold up every token behind them."""
        if self._writer.is_closing():
            return
        large: list[memoryview] = []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            if is_large := buffer.raw().nbytes >= _LARGE_BYTES:
                large.append(buffer.raw())
            return not is_large

        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL, buffer_callback=stays_inside)
        for array in large:
            self._writer.write(_header(-array.nbytes))
            self._writer.write(array)
        self._writer.writelines([_header(len(data)), data])

    async def receive(self) -> Any:
        """Raises EOFError or OSError once the connection has ended."""
        large: list[memoryview] = []
        while True:
            length = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES), signed=True)
            if length > 0:
                data = await self._reader.readexactly(length)
                return pickle.loads(data, buffers=large)
            large.append(await self._read_array(-length))

    async def _read_array(self, length: int) -> memoryview:
        """In pieces, or the reader would gather it all and copy it again. Memory from numpy comes
        in huge pages, which take far fewer faults."""
        array, filled = np.empty(length, np.uint8).data, 0
        while filled < length:
            piece = await self._reader.readexactly(min(length - filled, _LARGE_BYTES))
            array[filled : filled + len(piece)] = piece
            filled += len(piece)
        return array

    async def drain(self) -> None:
        await self._writer.drain()

    def close(self) -> None:
        """What the operating system has not taken yet is dropped: the other end may be stuck."""
        self._writer.transport.abort()


def _header(length: int) -> bytes:
    return length.to_bytes(_LENGTH_BYTES, signed=True)
