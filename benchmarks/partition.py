"""A cluster over three network namespaces, with one link cut and restored under open streams.

Each node has a proxy, and a link to the clients that is never cut. It needs Linux, iproute2 and
user namespaces, and touches none of the machine's own interfaces.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import httpx
import psutil
import yaml

from benchmarks.common import DEFAULT_MODEL, print_table
from tests.support.isolation import isolated_environment
from tests.support.server import config_for_model
from tests.support.serving import Endpoint
from tests.support.waiting import wait_until
from tokenloom import Pipeline

NODES, HEAD, CUT = (1, 2, 3), 1, 3
NAME = "chat-0"


def ip(arguments: str, inside: tuple[str, ...] = ()) -> None:
    subprocess.run([*inside, "ip", *arguments.split()], check=True)


class Node:
    """It is 10.1.0.N to the cluster, and 10.2.0.N to the clients."""

    def __init__(self, number: int, folder: Path) -> None:
        self.number, self._folder = number, folder
        self.url = f"http://10.2.0.{number}:5543"
        holder = subprocess.Popen(["unshare", "--net", "sleep", "infinity"])
        wait_until(lambda: psutil.Process(holder.pid).name() == "sleep")
        self._inside = ("nsenter", f"--net=/proc/{holder.pid}/ns/net")
        ip("link set lo up", self._inside)
        for net, bridge in ((1, "cluster"), (2, "clients")):
            ip(f"link add {bridge}{number} type veth peer name eth{net} netns {holder.pid}")
            ip(f"link set {bridge}{number} master {bridge} up")
            ip(f"address add 10.{net}.0.{number}/24 dev eth{net}", self._inside)
            ip(f"link set eth{net} up", self._inside)

    def run(self, program: str, *args: str) -> None:
        command = [*self._inside, str(Path(sys.executable).with_name(program)), *args]
        with (self._folder / "commands.log").open("ab") as log:
            if subprocess.run(command, stdout=log, stderr=log).returncode:
                sys.exit((self._folder / "commands.log").read_text())

    def start_ray(self) -> None:
        role = "--head" if self.number == HEAD else f"--address=10.1.0.{HEAD}:6379"
        sizes = "--num-cpus=1", "--object-store-memory=200000000"
        self.run("ray", "start", role, f"--node-ip-address=10.1.0.{self.number}", *sizes)

    def is_ready(self) -> bool:
        with contextlib.suppress(httpx.HTTPError):
            return httpx.get(f"{self.url}/health", trust_env=False).status_code == 200
        return False


def cluster_config(model: str) -> dict[str, Any]:
    config = config_for_model(model, "cluster.yaml", speculation=False)
    config |= {"proxy_location": "EveryNode", "http_options": {"host": "0.0.0.0", "port": 5543}}
    [app] = config["applications"]
    app["args"]["endpoints"][0]["task"] = "chat"
    everywhere = {"num_replicas": len(NODES), "max_replicas_per_node": 1}
    names = (f"{NAME}-{stage}" for stage in ("tokenizer", "prefill", "decode"))
    app["deployments"] = [{"name": name, **everywhere} for name in names]
    unpinned = {"ray_actor_options": {"num_cpus": 0}}
    app["deployments"].append({"name": "ingress", **everywhere, **unpinned})
    return config


@contextlib.contextmanager
def cluster(model: str) -> Iterator[list[Node]]:
    with tempfile.TemporaryDirectory(prefix="tl") as name:
        folder = Path(name)
        # Ray may use addresses other than loopback: no route leads out of these namespaces.
        several = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "RAY_TMPDIR": name}
        os.environ.update(isolated_environment(folder) | several | {"HF_HUB_OFFLINE": "1"})
        ip("link set lo up")
        for bridge in ("cluster", "clients"):
            ip(f"link add {bridge} up type bridge")
        ip("address add 10.2.0.254/24 dev clients")
        try:
            nodes = [Node(number, folder) for number in NODES]
            for node in nodes:
                node.start_ray()
            (folder / "config.yaml").write_text(yaml.safe_dump(cluster_config(model)))
            nodes[0].run("serve", "deploy", str(folder / "config.yaml"))
            wait_until(lambda: all(node.is_ready() for node in nodes), 400, pause=1)
            yield nodes
        finally:
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


def read(stream: Iterator[Any], text: str) -> tuple[str, float]:
    """The whole text, and the longest pause in it."""
    last, longest = time.monotonic(), 0.0
    for chunk in stream:
        text += chunk["generations"][0]["text"] if "generations" in chunk else str(chunk)
        longest, last = max(longest, time.monotonic() - last), time.monotonic()
    return text, longest


def measure(nodes: list[Node], bodies: list[dict], expected: list[str], seconds: float) -> bool:
    doors = [Endpoint(SimpleNamespace(url=node.url), NAME) for node in nodes]

    def is_whole() -> bool:
        return all(len(door.stats()["replicas"]) == 3 * len(NODES) for door in doors)

    wait_until(is_whole, 400, pause=1)
    time.sleep(5)  # Until every proxy knows the ingress on its own node.
    streams = [doors[n % len(doors)].stream(**body) for n, body in enumerate(bodies)]
    firsts = [next(stream)["generations"][0]["text"] for stream in streams]
    busy = [replica for replica in doors[0].stats()["replicas"] if replica.get("batches")]
    assert len(busy) == len(NODES), "a decode replica has no stream to lose"
    with ThreadPoolExecutor(len(streams)) as pool:
        reads = [pool.submit(read, *pair) for pair in zip(streams, firsts, strict=True)]
        ip(f"link set cluster{CUT} nomaster")  # Packets vanish, and no connection is closed.
        unhealthy, restore_at = 0, time.monotonic() + seconds
        while time.monotonic() < restore_at:
            unhealthy += sum(not node.is_ready() for node in nodes if node.number != CUT)
            time.sleep(0.5)
        is_noticed = not nodes[CUT - 1].is_ready()
        ip(f"link set cluster{CUT} master cluster")
        results = [future.result() for future in reads]
    rows = [
        [NODES[n % len(NODES)], text == expected[n], f"{pause:.1f}"]
        for n, (text, pause) in enumerate(results)
    ]
    print_table(["Through node", "Identical", "Longest pause, s"], rows)
    print(f"Failed health checks on the other nodes: {unhealthy}; on node {CUT}: {is_noticed}")
    wait_until(is_whole, 400, pause=1)
    sessions = [door.http.get(f"{door.url}/sessions").json()["sessions"] for door in doors]
    stored = all(own == sessions[0] and len(own) == len(bodies) for own in sessions)
    print(f"Every node lists every stream's session: {stored}")
    wrong = [text for (text, _), right in zip(results, expected, strict=True) if text != right]
    print(*(f"A stream ended with: {text[-300:]}" for text in wrong), sep="\n")
    return stored and not wrong and not unhealthy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--cut-seconds", type=float, default=12)
    parser.add_argument("--tokens", type=int, default=400, help="in each stream")
    parser.add_argument("--expected", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    shared = {"max_new_tokens": args.tokens, "ignore_eos": True, "do_sample": True}
    bodies = [{"prompt": f"Story {n}: Once", "seed": n, **shared} for n in range(2 * len(NODES))]
    if args.expected:
        with cluster(args.model) as nodes:
            expected = yaml.safe_load(args.expected.read_text())
            passed = measure(nodes, bodies, expected, args.cut_seconds)
        sys.exit(0 if passed else "The cluster did not survive the cut.")
    # The model is fetched here, while there is a network. The rest runs as the first process of
    # a namespace, whose end also ends all of Ray's.
    with Pipeline.create("chat", args.model) as chat, tempfile.NamedTemporaryFile("w") as file:
        yaml.safe_dump([chat(**body).generations[0].text for body in bodies], file)
        chat.close()
        namespaces = ["--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
        again = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--expected", file.name]
        sys.exit(subprocess.run(["unshare", *namespaces, *again]).returncode)


if __name__ == "__main__":
    main()
