"""The fork server, with a script in the place of Ray's worker."""

import json
import os
import resource
import shlex
import socket
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from deployments.ray_internals.fork_client import _stand_in_for_fork, peer_pid
from deployments.ray_internals.fork_server import ForkServer
from tests.support.waiting import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the fork server")

WORKER = """
import json, os, resource, sys
facts = {
    "is_forked": "ray.serve" in sys.modules,
    "pid": os.getpid(),
    "group": os.getpgid(0),
    "argv": sys.argv[1:],
    "environment": dict(os.environ),
    "open_files": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
}
if facts["is_forked"]:
    import numpy, ray
    facts["random"] = numpy.random.random()
    for name in ray._private.ray_constants.THREAD_POOL_MODULES:
        if name in sys.modules:
            before = len(os.listdir("/proc/self/task"))
            sys.modules[name].set_num_threads(3)
            facts["new_threads"] = len(os.listdir("/proc/self/task")) - before
print(json.dumps(facts), flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def server():
    started = ForkServer()
    with started.process:
        yield started
        started.process.kill()


@contextmanager
def worker(server, folder, context=None, **options):
    """Starts one as Ray's node manager does. Gives the process, and what the script saw."""
    (script := folder / "worker.py").write_text(WORKER)
    [flag] = server.reroute([f"--python_worker_command={sys.executable} {script} --id=7"])
    command = shlex.split(flag.partition("=")[2])
    command += [f"--serialized-runtime-env-context={json.dumps(context or {})}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, **options) as process:
        yield process, json.loads(process.stdout.readline())


def test_a_fork_has_what_ray_gave_its_process(server, tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (321, 400))

    replica = {"RAY_SERVE_INTERNAL_DEPLOYMENT_NAME": "decode"}
    context = {"env_vars": replica | {"SAME": "1"}, "py_executable": sys.executable}
    options = {"env": os.environ | {"SAME": "1"}, "process_group": 0, "preexec_fn": limit_files}
    with worker(server, tmp_path, context, **options) as (process, facts):
        assert facts["is_forked"]
        assert (facts["argv"], facts["group"], facts["open_files"]) == (
            ["--id=7"],
            process.pid,
            321,
        )
        assert facts["environment"].items() >= context["env_vars"].items()
        assert facts["new_threads"] == 2
    with worker(server, tmp_path) as (_, other):
        assert other["random"] != facts["random"]
        assert "SAME" not in other["environment"]


@pytest.mark.parametrize(
    "context",
    [{"env_vars": {"OWN": "1"}}, {"py_executable": "other"}, {"command_prefix": ["cd", "a", "&&"]}],
)
def test_a_worker_with_its_own_runtime_environment_is_not_forked(server, tmp_path, context):
    with worker(server, tmp_path, context) as (process, facts):
        assert (facts["is_forked"], facts["pid"]) == (False, process.pid)


def test_a_fork_and_its_stand_in_end_together(server, tmp_path):
    with worker(server, tmp_path) as (process, facts):
        psutil.Process(facts["pid"]).kill()
        wait_until(lambda: process.poll() is not None)
    with worker(server, tmp_path) as (process, facts):
        process.kill()
        wait_until(lambda: not psutil.pid_exists(facts["pid"]))


def test_a_process_of_another_user_is_refused(monkeypatch):
    one, other = socket.socketpair()
    with one, other:
        assert peer_pid(one) == os.getpid()
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        with pytest.raises(PermissionError):
            peer_pid(one)


def test_a_server_of_another_user_is_told_nothing_and_stops_no_worker(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"\0{tmp_path.name}-{os.getpid()}")
        listener.listen()
        _stand_in_for_fork(f"{tmp_path.name}-{os.getpid()}", {"environment": {"KEY": "secret"}})
        with listener.accept()[0] as connection:
            assert connection.recv(100) == b""


def test_workers_outlive_the_server_and_start_without_it(server, tmp_path):
    """The last test here, since it ends the server."""
    with worker(server, tmp_path) as (earlier, _):
        server.process.kill()
        server.process.wait()
        with worker(server, tmp_path) as (_, facts):
            assert not facts["is_forked"]
        assert earlier.poll() is None
