"""The Ray of `make serve`, without the tests' isolation, in a network that has only loopback."""

import contextlib
import ipaddress
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import yaml

from tests.support.server import ROOT, Server, find_processes, shipped_config

TRACED_WITHOUT_NETWORK = [
    *("unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"),
    *("strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto", "-e", "signal=none", "-o"),
]


@pytest.fixture
def folder():
    trial = ["env", *TRACED_WITHOUT_NETWORK, os.devnull, "true"]
    if subprocess.run(trial).returncode:
        reason = "it needs user namespaces, strace and ip (on Debian: strace and iproute2)"
        assert os.environ.get("CI") != "true", reason
        pytest.skip(f"the test of what Ray contacts was left out: {reason}")
    with tempfile.TemporaryDirectory(prefix="tl") as name:  # Short, for Ray's sockets.
        yield Path(name)


def test_make_serve_contacts_no_other_host_and_leaves_no_process_when_killed(folder):
    config = shipped_config()
    config["applications"][0]["args"] = {"endpoints": []}  # Ray is up by the time that this fails.
    (folder / "c.yaml").write_text(yaml.safe_dump(config))
    (home := folder / "home").mkdir()
    [recipe] = re.findall(r"/python (.*) configs/textgen.yaml", (ROOT / "Makefile").read_text())
    command = [sys.executable, *recipe.split(), folder / "c.yaml"]
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "ORT_", "HF_"))}
    environment |= {"HOME": str(home), "RAY_TMPDIR": str(folder), "PYTHONUNBUFFERED": "1"}

    with (folder / "server.log").open("wb") as log:
        traced = [*TRACED_WITHOUT_NETWORK, folder / "trace", *command, "--address", "local"]
        tracer = subprocess.Popen(traced, env=environment, stdout=log, stderr=log)
    try:
        Server("", tracer, folder, environment).wait_for("tokenloom cannot start")
    finally:
        family = psutil.Process(tracer.pid).children(recursive=True)
        controllers = find_processes(tracer.pid, "ray::ServeController")
        parents = [" ".join(controller.parent().cmdline()) for controller in controllers]
        groups = set()
        for process in family[1:]:
            with contextlib.suppress(ProcessLookupError):
                groups.add(os.getpgid(process.pid))
        family[0].kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            tracer.wait(30)  # It ends with the last process that it follows.
        is_all_gone = tracer.poll() is not None
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    assert is_all_gone
    assert ["fork_server" in parent for parent in parents] == [True]
    assert len(groups) == 1  # A worker outside it would stay under an init that reaps nothing.

    pattern = r'port=htons\((\d+)\),[^}]*?"([^"]+)"'
    contacted = set(re.findall(pattern, (folder / "trace").read_text(errors="replace")))
    assert contacted
    for port, host in contacted:
        assert ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
        assert port != "53"
    assert [path.name for path in home.rglob("*") if path.is_file()] == ["auth_token"]
