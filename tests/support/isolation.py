"""Keeps the Ray that benchmarks and tests start from contacting anything beyond this machine."""

import os
import secrets
from pathlib import Path


def isolated_environment(home: Path) -> dict[str, str]:
    """Variables to add to the environment. `home` becomes HOME, and the caches stay put."""
    # Without this file, a Ray head asks cloud metadata addresses which cloud it is on.
    home.mkdir(parents=True, exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
        "HOME": str(home),
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled://",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Makes the node's address loopback.
        "ORT_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
