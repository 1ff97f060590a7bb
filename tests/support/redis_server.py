"""A real Redis of the test's own."""

import contextlib
import os
import shutil
import socket
import subprocess

import pytest

from tests.support.ports import free_port
from tests.support.waiting import wait_until

PASSWORD = "redis-password"
NO_REDIS = "there is no redis-server on PATH (on Debian: apt-get install redis-server)"


@contextlib.contextmanager
def redis_server(folder, port=None, options=()):
    """Gives its URL."""
    if not shutil.which("redis-server"):
        assert os.environ.get("CI") != "true", NO_REDIS
        pytest.skip(f"a test of Redis was left out: {NO_REDIS}")
    port = port or free_port()
    basic = f"--bind 127.0.0.1 --port {port} --appendonly yes --requirepass {PASSWORD}".split()

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(["redis-server", *basic, *options], cwd=folder) as process:
        try:
            wait_until(listens)
            yield f"redis://:{PASSWORD}@127.0.0.1:{port}/0"
        finally:
            process.terminate()
