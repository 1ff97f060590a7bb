import socket
import subprocess
import sys

from tests.support.ports import free_port
from tests.support.server import ROOT


def test_a_port_stays_free_for_a_server_that_is_slow_to_start():
    port = free_port()
    script = "from tests.support.ports import free_port; print(free_port())"
    assert int(subprocess.check_output([sys.executable, "-c", script], cwd=ROOT)) != port
    assert free_port() != port
    for _ in range(1000):
        with socket.create_server(("127.0.0.1", 0)) as any_other:
            assert any_other.getsockname()[1] > port
    socket.create_server(("127.0.0.1", port)).close()
