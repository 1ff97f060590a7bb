"""Changes to Serve's proxy, which has no settings for them."""

import socket
from typing import Any

from ray.serve._private import http_util
from ray.serve._private.proxy import HTTPProxy

_choose_handle = HTTPProxy.setup_request_context_and_handle


def set_up() -> None:
    """The proxy calls it before it listens. Users' configs name it, so it must keep its name."""
    http_util.set_socket_reuse_port = _reuse_address
    HTTPProxy.setup_request_context_and_handle = _let_probes_pass  # type: ignore[method-assign]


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
    if kwargs["proxy_request"].method in ("GET", "HEAD", "OPTIONS"):
        handle = handle.options(_by_reference=True)
    return handle, request_id
