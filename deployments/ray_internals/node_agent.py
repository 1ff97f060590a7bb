"""Runs Ray's node agent, which exports the metrics, on a Ray that tokenloom has started."""

import os
import runpy
import sys

from ray.dashboard import utils
from ray.dashboard.modules.aggregator.aggregator_agent import AggregatorAgent
from ray.dashboard.modules.reporter import reporter_agent
from ray.dashboard.modules.reporter.reporter_agent import ReporterAgent

if __name__ == "__main__":
    # The agent would look for the raylet among its ancestors, where a fork does not have it.
    psutil = vars(reporter_agent)["psutil"]  # Ray's own copy.
    raylet = psutil.Process(int(os.environ["RAY_RAYLET_PID"]))
    ReporterAgent._get_raylet_proc = lambda self: raylet  # type: ignore[method-assign]
    if "--no-dashboard" in sys.argv:
        sys.argv.remove("--no-dashboard")
        # The other modules serve only the dashboard, and one would look for it every second.
        utils.get_all_modules = lambda module_type: [ReporterAgent, AggregatorAgent]
    runpy.run_module("ray.dashboard.agent", run_name="__main__")
