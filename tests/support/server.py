"""Starts a server as a user would, on a free loopback port and with a Ray of its own."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import yaml

from tests.support.isolation import isolated_environment
from tests.support.ports import free_port

ROOT = Path(__file__).parents[2]
READY = "tokenloom is ready"
CONFINED_RUN = "python", "-m", "tokenloom.serve", "run"  # As in `make serve`.
RAYS_RUN = "serve", "run"  # It forks no worker, so it takes three times as long to start.


@dataclass
class Server:
    url: str
    process: subprocess.Popen[bytes]
    folder: Path
    environment: dict[str, str]

    @property
    def port(self) -> int:
        return int(self.url.split("/")[2].rpartition(":")[2])

    @property
    def log(self) -> str:
        return (self.folder / "server.log").read_text(errors="replace")

    def wait_for(self, text: str, seconds: float = 400) -> None:
        deadline = time.monotonic() + seconds
        while True:
            exited = self.process.poll() is not None
            log = self.log
            if text in log:
                return
            if exited or "failed with exception" in log or time.monotonic() > deadline:
                raise RuntimeError(f"the server never printed {text!r}:\n{log}")
            time.sleep(0.1)

    def replica_pid(self, deployment: str) -> int:
        """The process of one of the deployment's replicas in this server."""
        return find_processes(self.process.pid, f":{deployment}")[0].pid

    @property
    def ray_address(self) -> str:
        [process, *_] = find_processes(self.process.pid, "--gcs-address=")
        return " ".join(process.cmdline()).partition("--gcs-address=")[2].split()[0]

    def stop(self, how: signal.Signals = signal.SIGINT) -> list[psutil.Process]:
        """Press Ctrl-C. Returns the processes that outlived it and had to be killed."""
        if self.process.poll() is not None:
            return []
        parent = psutil.Process(self.process.pid)
        family = [parent, *parent.children(recursive=True)]
        self.process.send_signal(how)
        deadline = time.monotonic() + 60
        while (alive := [p for p in family if _is_running(p)]) and time.monotonic() < deadline:
            time.sleep(0.1)
        for process in alive:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        return alive


def find_processes(ancestor: int, text: str) -> list[psutil.Process]:
    """Those of its descendants that have `text` in their command line."""
    found = []
    for process in psutil.Process(ancestor).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] if text in " ".join(process.cmdline()) else []
    return found


def memory_gb(pid: int) -> float:
    """Of a process and its descendants, with shared pages counted once (PSS)."""
    parent, total = psutil.Process(pid), 0
    for process in (parent, *parent.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total / 1e9


def shipped_config(name: str = "textgen.yaml") -> dict[str, Any]:
    return dict(yaml.safe_load((ROOT / "configs" / name).read_text()))


def config_for_model(model: str, file: str = "throughput.yaml", **kwargs: Any) -> dict[str, Any]:
    config = shipped_config(file)
    [endpoint] = config["applications"][0]["args"]["endpoints"]
    endpoint["model"] = model
    endpoint["kwargs"] |= kwargs
    return config


@contextlib.contextmanager
def launch(command: Sequence[str], port: int) -> Iterator[Server]:
    """Run one of this environment's programs. It does not wait until the server is ready."""
    folder = Path(tempfile.mkdtemp(prefix="tl"))  # Short, because Ray puts sockets in it.
    environment = os.environ | isolated_environment(folder) | {"RAY_TMPDIR": str(folder)}
    with (folder / "server.log").open("wb") as log:
        process = subprocess.Popen(
            [str(Path(sys.executable).with_name(command[0])), *command[1:]],
            env=environment | {"RAY_ADDRESS": "local", "PYTHONUNBUFFERED": "1"},
            stdout=log,
            stderr=log,
            # A shell's background jobs ignore Ctrl-C, and their children inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    server = Server(f"http://127.0.0.1:{port}", process, folder, environment)
    try:
        yield server
    finally:
        server.stop()
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def serve_run(
    config: dict[str, Any],
    wait_for: str = READY,
    flags: Sequence[str] = (),
    port: int = 0,
    command: Sequence[str] = (*CONFINED_RUN, "--no-dashboard"),
) -> Iterator[Server]:
    port = port or free_port()
    config = config | {"http_options": config["http_options"] | {"port": port}}
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        yaml.safe_dump(config, file)
        with launch([*command, file.name, *flags], port) as server:
            server.url += config["applications"][0].get("route_prefix", "").rstrip("/")
            server.wait_for(wait_for)
            yield server


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
