"""Runs Optimum and ONNX Runtime GenAI's builder, each with packages of its own."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).parent


def export(exporter, jobs):
    """`exporter` is "optimum" or "genai". Each job is a checkpoint, a new folder and options."""
    offline = {"HF_HUB_OFFLINE": "1", "ORT_DISABLE_TELEMETRY": "1"}
    environment = os.environ | offline | {"PYTHONPATH": str(_packages(exporter))}
    _run([HERE / f"run_{exporter}.py", json.dumps(jobs, default=str)], environment)


def _packages(exporter):
    requirements = HERE / f"{exporter}.txt"
    key = hashlib.sha256(requirements.read_bytes() + sys.version.encode()).hexdigest()[:12]
    folder = Path(os.environ["XDG_CACHE_HOME"]) / "tokenloom-tests" / f"{exporter}-{key}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            install = ["-m", "pip", "install", "--no-deps", "--no-compile", "--target", partial]
            _run([*install, "-r", requirements], os.environ)
            partial.rename(folder)
    return folder


def _run(arguments, environment):
    result = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
