"""Runs in Serve's proxy, before it listens. Users' configs name it, so it must keep its name."""

import socket

from ray.serve._private import http_util


def reuse_address() -> None:
    """Lets a server restart on its port at once, but not share it with one that still runs.

    Serve sets SO_REUSEADDR only together with SO_REUSEPORT.
    """
    http_util.set_socket_reuse_port = _set_reuse_address


def _set_reuse_address(sock: socket.socket) -> bool:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return True
