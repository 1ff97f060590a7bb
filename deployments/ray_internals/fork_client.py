"""`python -IS fork_client.py SERVER COMMAND...` has the fork server run one of Ray's commands.

The process that Ray started then stands in for the fork: when either of them ends, so does the
other. A command that cannot be forked runs as Ray gave it. This file imports only the standard
library, so that it starts in a few milliseconds.
"""

import contextlib
import json
import os
import socket
import struct
import sys

STANDARD_STREAMS = (0, 1, 2)
_CONTEXT_FLAG = "--serialized-runtime-env-context="
# Serve names each replica in these variables, and reads them only when the replica runs.
_REPLICA_VARIABLES = "RAY_SERVE_INTERNAL_DEPLOYMENT_"


def peer_pid(connection: socket.socket) -> int:
    """Any user can reach an abstract socket, so both ends refuse a process of another user."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    pid, user, _ = struct.unpack("iII", credentials)
    if user != os.geteuid():
        raise PermissionError(f"process {pid} belongs to another user")
    return int(pid)


def fork_request(command: list[str]) -> dict[str, object] | None:
    """The script and environment for a fork, or None if the worker needs a process of its own.

    Modules read their settings when they are imported, and the fork server has imported them
    already. So a worker is forked only if its runtime environment changes nothing.
    """
    python, *arguments = command
    flags = [flag.removeprefix(_CONTEXT_FLAG) for flag in command if flag.startswith(_CONTEXT_FLAG)]
    context = json.loads(flags[0]) if flags else {}
    variables = context.pop("env_vars", {})
    if context.pop("py_executable", python) != python or any(context.values()):
        return None
    changed = [name for name, value in variables.items() if os.environ.get(name) != value]
    if not all(name.startswith(_REPLICA_VARIABLES) for name in changed):
        return None
    # Ray puts a script in front of a worker's own, which only applies the runtime environment.
    last_script = max(at for at, argument in enumerate(arguments) if _is_script(argument))
    argv = [a for a in arguments[last_script:] if not a.startswith((_CONTEXT_FLAG, "--language="))]
    return {"argv": argv, "environment": os.environ | variables}


def _is_script(argument: str) -> bool:
    return argument.endswith(".py") and not argument.startswith("-")


def _stand_in_for_fork(server: str, request: dict[str, object]) -> None:
    """Returns only if the server made no fork, or has ended and left its name to another user."""
    without_server = contextlib.suppress(ConnectionError, PermissionError)
    with socket.socket(socket.AF_UNIX) as connection, without_server:
        connection.connect(f"\0{server}")
        peer_pid(connection)
        socket.send_fds(connection, [b"\n"], STANDARD_STREAMS)
        connection.sendall(json.dumps(request).encode() + b"\n")
        if connection.recv(1):
            # A shell waits for the fork's end of the connection to close, in far less memory.
            os.dup2(connection.fileno(), 0)
            os.execv("/bin/sh", ["sh", "-c", "read -r _"])


if __name__ == "__main__":
    _, server, *command = sys.argv
    if request := fork_request(command):
        _stand_in_for_fork(server, request)
    os.execv(command[0], command)
