"""A real nginx of the test's own, on its default settings."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.ports import free_port
from tests.support.waiting import wait_until

NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
NO_NGINX = "there is no nginx on PATH (on Debian: apt-get install nginx)"
# Beside the one location, it only keeps nginx in the foreground and inside its folder.
CONFIG = """
daemon off; master_process off; pid nginx.pid; events {{}}
http {{
  access_log off;
  client_body_temp_path tmp; proxy_temp_path tmp;
  fastcgi_temp_path tmp; scgi_temp_path tmp; uwsgi_temp_path tmp;
  server {{
    listen 127.0.0.1:{port};
    location /llm/ {{ proxy_pass {upstream}/; }}
  }}
}}
"""


@contextlib.contextmanager
def behind_nginx(upstream):
    """Gives the URL, with a path prefix, at which nginx serves `upstream`."""
    if not NGINX:
        assert os.environ.get("CI") != "true", NO_NGINX
        pytest.skip(f"a test through nginx was left out: {NO_NGINX}")
    port = free_port()

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "nginx.conf").write_text(CONFIG.format(port=port, upstream=upstream))
        with subprocess.Popen([NGINX, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
            try:
                wait_until(listens)
                yield f"http://127.0.0.1:{port}/llm"
            finally:
                process.terminate()
