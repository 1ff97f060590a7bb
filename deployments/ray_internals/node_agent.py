"""Ray's agent for a node without a dashboard: it exports metrics and events, and does no more.

Ray's own script imports all of the dashboard's modules, and looks for the dashboard every second.
"""

import runpy

from ray.dashboard import utils
from ray.dashboard.modules.aggregator.aggregator_agent import AggregatorAgent
from ray.dashboard.modules.reporter.reporter_agent import ReporterAgent

if __name__ == "__main__":
    utils.get_all_modules = lambda module_type: [ReporterAgent, AggregatorAgent]
    runpy.run_module("ray.dashboard.agent", run_name="__main__")
