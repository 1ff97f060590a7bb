"""Loopback ports for the servers that tests and benchmarks start."""

import socket

# A server takes seconds to start, and meanwhile the kernel could give any port from 32768 up to
# another socket. Ray's workers take those below 20000.
PORTS = range(20_000, 32_768)

_claims: list[socket.socket] = []


def free_port() -> int:
    """No other caller, in any process, gets the same port while this process lives."""
    for port in PORTS:
        # The UDP port of the same number marks it as taken, and does not hinder the server.
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind(("127.0.0.1", port))
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            claim.close()
        else:
            _claims.append(claim)
            return port
    raise RuntimeError(f"no port from {PORTS[0]} to {PORTS[-1]} is free")
