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


def application(server: Server) -> dict[str, Any]:
    """Its status and its deployments, as Serve's REST API gives them."""
    url = f"{_dashboard(server)}/api/serve/applications/"
    token = {"Authorization": f"Bearer {server.environment['RAY_AUTH_TOKEN']}"}
    details = httpx.get(url, headers=token, timeout=60, trust_env=False)
    return dict(details.raise_for_status().json()["applications"]["textgen"])


def wait_for_status(server: Server, wanted: str) -> None:
    wait_until(lambda: application(server)["status"] == wanted, 600, pause=0.5)


def _dashboard(server: Server) -> str:
    [address] = re.findall(r"dashboard at .*?(127\.0\.0\.1:\d+)", server.log)
    return f"http://{address}"
