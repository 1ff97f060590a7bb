"""Changes to Serve's proxy, which has no settings for them."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from ray.serve._private import http_util
from ray.serve._private.proxy import HTTPProxy

WITHOUT_BODY = ("GET", "HEAD", "OPTIONS")
STARTING_AT_ONCE = 4
LONGEST_TURN_SECONDS = 0.1  # So that an ingress that hangs does not hold up the others.

_choose_handle = HTTPProxy.setup_request_context_and_handle
_send_request = HTTPProxy.send_request_to_replica
_send_body = HTTPProxy.receive_asgi_messages
_turns = asyncio.Semaphore(STARTING_AT_ONCE)
_starting: dict[str, asyncio.TimerHandle] = {}


def set_up() -> None:
    """The proxy calls it before it listens. Users' configs name it, so it must keep its name."""
    http_util.set_socket_reuse_port = _reuse_address
    HTTPProxy.setup_request_context_and_handle = _let_probes_pass  # type: ignore[method-assign]
    HTTPProxy.send_request_to_replica = _send_in_turn  # type: ignore[method-assign]
    HTTPProxy.receive_asgi_messages = _note_start  # type: ignore[method-assign]


def _reuse_address(sock: socket.socket) -> bool:
    """Lets a server restart on its port at once, but not share it with one that still runs.

    Serve sets SO_REUSEADDR only together with SO_REUSEPORT.
    """
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return True


def _let_probes_pass(self: HTTPProxy, *args: Any, **kwargs: Any) -> Any:
    """A replica accepts gRPC calls one by one, so a health check would wait behind a burst of
    requests. Those without a body go as Ray calls instead."""
    handle, request_id = _choose_handle(self, *args, **kwargs)
    if kwargs["proxy_request"].method in WITHOUT_BODY:
        handle = handle.options(_by_reference=True)
    return handle, request_id


async def _send_in_turn(self: HTTPProxy, **request: Any) -> AsyncIterator[Any]:
    """Starts a burst of requests a few at a time, so that open streams' tokens pass in between."""
    if request["proxy_request"].method not in WITHOUT_BODY:
        await _turns.acquire()
        key, loop = request["internal_request_id"], asyncio.get_running_loop()
        _starting[key] = loop.call_later(LONGEST_TURN_SECONDS, _end_turn, key)
    async with aclosing(_send_request(self, **request)) as messages:
        async for message in messages:
            yield message


async def _note_start(self: HTTPProxy, request_metadata: Any) -> Any:
    """An ingress asks for the body when it has begun a request."""
    _end_turn(request_metadata.internal_request_id)
    return await _send_body(self, request_metadata)


def _end_turn(key: str) -> None:
    if timer := _starting.pop(key, None):
        timer.cancel()
        _turns.release()
