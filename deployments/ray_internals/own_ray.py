"""Changes to a Ray that this process starts, for which Ray has no settings.

That Ray contacts no other host, ends with this process, and forks its Python processes.
"""

import os
import site
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

from ray._private import node, ray_constants, services

from deployments.ray_internals.fork_server import ForkServer

# The user's own environment takes precedence over these.
_SETTINGS = {
    # No other node will join, so Ray's own ports can stay on loopback. Otherwise Ray looks for
    # its address with a socket that it connects to a public DNS server.
    ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
    # With this on, each worker would leave the reaper's process group for one of its own.
    "RAY_process_group_cleanup_enabled": "0",
    # Ray would keep an idle worker for each core, and no replica can use one of those.
    "RAY_num_workers_soft_limit": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # Ray would remember 100,000 replicas that have ended, and each load of a model adds four.
    "RAY_maximum_gcs_destroyed_actor_cached_count": "100",
    # The rest slow down Ray's periodic work, which costs an idle server a tenth of a core. First,
    # the log monitor looks for new log files once a second, in place of ten times.
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",
    "LOG_NAME_UPDATE_INTERVAL_S": "1",
    # The node's CPU, memory and disk statistics, the states of tasks, and timings of Ray's loops.
    "REPORTER_UPDATE_INTERVAL_MS": "30000",
    "RAY_task_events_report_interval_ms": "10000",
    "RAY_event_stats": "0",
    # The dashboard's statistics of its own processes, and its search for new events.
    "METRICS_RECORD_INTERVAL_S": "30",
    "SCAN_EVENT_DIR_INTERVAL_SECONDS": "10",
    # These timers serve clusters that have several nodes and many short tasks.
    "RAY_gcs_pull_resource_loads_period_milliseconds": "5000",
    "RAY_kill_idle_workers_interval_ms": "1000",
    "RAY_local_fs_monitor_interval_ms": "1000",
    "RAY_object_manager_timer_freq_ms": "1000",
    "RAY_raylet_check_gc_period_milliseconds": "1000",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
}
_RAYS_AGENT = str(Path(services.RAY_PATH, "dashboard", "agent.py"))
_OUR_AGENT = str(Path(__file__).with_name("node_agent.py"))


def confine_own_ray(*, has_dashboard: bool = True) -> None:
    """Call it before `ray.init`. It changes nothing if that joins a Ray that is running."""
    _ConfinedNode.has_dashboard = has_dashboard
    node.Node = _ConfinedNode  # type: ignore[misc, assignment]


@cache
def start_helpers() -> tuple["subprocess.Popen[bytes]", ForkServer | None]:
    """Starts the reaper and the fork server. An early call lets the latter import meanwhile."""
    os.environ.update(_SETTINGS | dict(os.environ))
    if os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] == "0":
        ray_constants.ENABLE_RAY_CLUSTER = False
    reaper = _start_reaper()
    # The system libraries of macOS are not safe to use after a fork.
    return reaper, ForkServer(reaper.pid) if sys.platform == "linux" else None


class _ConfinedNode(node.Node):
    has_dashboard = True

    def __init__(self, ray_params: Any, head: bool = False, **options: Any) -> None:
        if not head:
            super().__init__(ray_params, head, **options)
            return
        start_helpers()
        if not ray_params.metrics_export_port:
            # Ray's agent keeps the series of every replica that ever ran: 1 MB for each load.
            os.environ.setdefault("RAY_enable_metrics_collection", "0")
        with patch.object(services, "ConsolePopen", self._start_process):
            super().__init__(ray_params, head, **options)

    def start_gcs_server(self) -> None:
        """A process that joins Ray takes 127.0.0.1 to mean the machine's outward address, where
        this Ray does not listen. It leaves this other spelling of 127.0.0.1 alone."""
        super().start_gcs_server()  # type: ignore[no-untyped-call]
        self._gcs_address = self.gcs_address.replace("127.0.0.1:", "[::ffff:127.0.0.1]:")

    def start_api_server(self, **options: Any) -> None:
        """Ray's API server asks the metadata addresses of three clouds where it runs, even with
        usage statistics off, unless its home has this file. So it gets a home of its own."""
        if not self.has_dashboard:  # Its only other job is to report usage statistics.
            self._webui_url = ""
            return
        home = Path(self.get_session_dir_path(), "api-home")  # type: ignore[no-untyped-call]
        home.mkdir()
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        if (real := Path.home() / ".ray").is_dir():  # It holds Ray's token.
            (home / ".ray").symlink_to(real)
        with patch.dict(os.environ, HOME=str(home), PYTHONUSERBASE=site.getuserbase()):
            super().start_api_server(**options)

    def _start_process(self, command: list[str], **options: Any) -> "subprocess.Popen[bytes]":
        reaper, fork_server = start_helpers()
        agent = [_OUR_AGENT] if self.has_dashboard else [_OUR_AGENT, "--no-dashboard"]
        rays, ours = subprocess.list2cmdline([_RAYS_AGENT]), subprocess.list2cmdline(agent)
        command = [argument.replace(rays, ours) for argument in command]
        if fork_server:
            command = fork_server.reroute(command)
        return subprocess.Popen(command, process_group=reaper.pid, **options)


def _start_reaper() -> "subprocess.Popen[bytes]":
    """Starts a process that kills its whole process group once this one has ended, in any way.

    The kernel kills Ray's main processes with this one, but not their agents and workers.
    """
    wait_then_kill = ["/bin/sh", "-c", "read -r _; kill -s KILL 0"]
    return subprocess.Popen(wait_then_kill, stdin=subprocess.PIPE, process_group=0)
