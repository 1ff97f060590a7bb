"""A process that imports Serve and tokenloom once, and forks Ray's Python processes on request.

Each of those processes would otherwise spend seconds on the same imports, and keep its own copy
of them in memory. Ray has no setting for this, so its commands are sent through `fork_client`.
"""

import ctypes
import gc
import importlib
import json
import os
import resource
import runpy
import secrets
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any
from unittest.mock import patch

from deployments.ray_internals import fork_client

_PRELOADED = (
    "ray._private.workers.default_worker",
    "ray.serve._private.controller",
    "deployments.server.app",
)
_WORKER_FLAGS = (
    "--python_worker_command=",
    "--dashboard_agent_command=",
    "--runtime_env_agent_command=",
)
_DAEMONS = ("log_monitor.py", "monitor.py")


class ForkServer:
    """The handle of the process that starts Ray. The server gets that process's environment."""

    def __init__(self, process_group: int | None = None) -> None:
        name = f"tokenloom-{secrets.token_hex(16)}"
        self._client = [sys.executable, "-IS", fork_client.__file__, name]
        # Clients can connect at once, and wait in the backlog while the server imports.
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"\0{name}")
            listener.listen()
            program = (
                f"import sys; sys.path[:] = {sys.path!r}; "
                f"from {__name__} import main; main({listener.fileno()})"
            )
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", program],
                stdin=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                process_group=process_group,
            )

    def reroute(self, command: list[str]) -> list[str]:
        """One of the commands that start a Ray node, changed so that its Python is forked."""
        if any(Path(argument).name in _DAEMONS for argument in command[:3]):
            return self._client + command
        client = subprocess.list2cmdline(self._client)
        return [
            argument.replace("=", f"={client} ", 1)
            if argument.startswith(_WORKER_FLAGS)
            else argument
            for argument in command
        ]


def main(listener_descriptor: int) -> None:
    inherited = dict(os.environ)
    _preload()
    with socket.socket(fileno=listener_descriptor) as listener:
        connection, client = _fork_for_each_client(listener)
    request = _read_request(connection)
    _take_place_of(client)
    # The imports have set some variables, which must not be set back.
    os.environ.update(request["environment"].items() - inherited.items())
    connection.sendall(b"\n")
    threading.Thread(target=_end_with_client, args=[connection], daemon=True).start()
    _run(request["argv"])


def set_num_threads(count: int) -> None:
    """Ray calls this with a worker's CPUs, since numpy was loaded too early to read them."""
    numpy = ctypes.CDLL(sys.modules["numpy._core._multiarray_umath"].__file__)
    for name in ("scipy_openblas_set_num_threads64_", "openblas_set_num_threads"):
        if hasattr(numpy, name):
            getattr(numpy, name)(count)


def _preload() -> None:
    gc.disable()
    with patch.dict(os.environ, {"OMP_NUM_THREADS": "1"} | dict(os.environ)):
        importlib.import_module("numpy")
    for name in _PRELOADED:
        importlib.import_module(name)
    # A collection writes to every object that it visits, so each fork would copy their pages.
    gc.freeze()
    gc.enable()


def _fork_for_each_client(listener: socket.socket) -> tuple[socket.socket, int]:
    """Returns only in a fork, with the connection to its client and that client's process id."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the forks that end.
    while True:
        connection, _ = listener.accept()
        try:
            client = fork_client.peer_pid(connection)
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return connection, client
        except OSError as error:  # The client runs its command itself.
            print(f"tokenloom did not fork a process for Ray: {error}", file=sys.stderr)
        connection.close()


def _read_request(connection: socket.socket) -> Any:
    streams = fork_client.STANDARD_STREAMS
    _, descriptors, _, _ = socket.recv_fds(connection, 1, len(streams))
    for descriptor, stream in zip(descriptors, streams, strict=True):
        os.dup2(descriptor, stream)
        os.close(descriptor)
    with connection.makefile("rb") as lines:
        return json.loads(lines.readline())


def _take_place_of(client: int) -> None:
    """Copies what Ray has set up for the process that it started."""
    os.setpgid(0, os.getpgid(client))
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.prlimit(client, resource.RLIMIT_NOFILE))
    # With this score, the kernel ends a worker before Ray's own processes when memory runs out.
    Path("/proc/self/oom_score_adj").write_text(Path(f"/proc/{client}/oom_score_adj").read_text())


def _end_with_client(connection: socket.socket) -> None:
    try:
        connection.recv(1)
    finally:
        os._exit(1)


def _run(argv: list[str]) -> None:
    import numpy as np
    from ray._private import ray_constants

    np.random.seed()  # Every fork would otherwise draw the same numbers.
    ray_constants.THREAD_POOL_MODULES.append(__name__)
    core: Any = importlib.import_module("ray._raylet")
    core.Config.initialize("")  # Ray's C++ reads its settings from the environment again.
    core.setproctitle(argv[0])
    sys.argv = argv
    runpy.run_path(argv[0], run_name="__main__")
