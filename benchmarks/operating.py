"""What an operator does to a running server, with Serve's and tokenloom's own commands."""

import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import httpx
import yaml

from tests.support.server import Server
from tests.support.waiting import wait_until


def run(server: Server, program: str, *args: str) -> None:
    command = [str(Path(sys.executable).with_name(program)), *args]
    subprocess.run(command, env=server.environment, check=True, stdout=subprocess.DEVNULL)


def deploy(server: Server, config: dict[str, Any]) -> None:
    file = server.folder / "deploy.yaml"
    http_options = config["http_options"] | {"port": server.port}
    file.write_text(yaml.safe_dump(config | {"http_options": http_options}))
    run(server, "serve", "deploy", str(file), "--address", _dashboard(server))


def wait_for_status(server: Server, wanted: str) -> None:
    url = f"{_dashboard(server)}/api/serve/applications/"
    token = {"Authorization": f"Bearer {server.environment['RAY_AUTH_TOKEN']}"}

    def status() -> str:
        details = httpx.get(url, headers=token, timeout=60, trust_env=False).raise_for_status()
        return str(details.json()["applications"]["textgen"]["status"])

    wait_until(lambda: status() == wanted, 600, pause=1)


def _dashboard(server: Server) -> str:
    [address] = re.findall(r"dashboard at .*?(127\.0\.0\.1:\d+)", server.log)
    return f"http://{address}"
