"""A real Prometheus of the test's own, which scrapes one server."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import httpx
import pytest
import yaml

from tests.support.ports import free_port
from tests.support.waiting import wait_until

NO_PROMETHEUS = "there is no prometheus on PATH (on Debian: apt-get install prometheus)"


@contextlib.contextmanager
def prometheus(port, key):
    """Gives a function that runs a query, and returns each series' labels and value."""
    if not shutil.which("prometheus"):
        assert os.environ.get("CI") != "true", NO_PROMETHEUS
        pytest.skip(f"a test of the dashboard was left out: {NO_PROMETHEUS}")
    job = {"job_name": "tokenloom", "authorization": {"credentials": key}, "scrape_interval": "1s"}
    job["static_configs"] = [{"targets": [f"127.0.0.1:{port}"]}]
    address = f"127.0.0.1:{free_port()}"
    command = ["prometheus", "--config.file=config.yaml", "--storage.tsdb.path=data"]
    command += [f"--web.listen-address={address}", "--log.level=warn"]

    def query(expression):
        reply = http.get("/api/v1/query", params={"query": expression})
        assert reply.status_code == 200, reply.text
        return [
            (each["metric"], float(each["value"][1])) for each in reply.json()["data"]["result"]
        ]

    def has_scraped():
        with contextlib.suppress(httpx.TransportError):
            return http.get("/-/ready").status_code == 200 and query("up == 1")

    with (
        tempfile.TemporaryDirectory() as folder,
        httpx.Client(base_url=f"http://{address}", trust_env=False) as http,
    ):
        Path(folder, "config.yaml").write_text(yaml.safe_dump({"scrape_configs": [job]}))
        with subprocess.Popen(command, cwd=folder) as process:
            try:
                wait_until(has_scraped, pause=0.2)
                yield query
            finally:
                process.terminate()
