"""Exports checkpoints with ONNX Runtime GenAI's builder. It runs in a process of its own."""

import importlib.util
import json
import runpy
import sys
import tempfile
from pathlib import Path

# The builder is plain Python. Importing its package would load a library that has telemetry.
models = Path(importlib.util.find_spec("onnxruntime_genai").origin).with_name("models")
sys.path.insert(0, str(models))

for checkpoint, folder, precision, *options in json.loads(sys.argv[1]):
    with tempfile.TemporaryDirectory() as temporary:
        scratch = str(Path(temporary) / "cache")
        sys.argv[1:] = ["-i", checkpoint, "-o", folder, "-p", precision, "-e", "cpu", "-c", scratch]
        sys.argv += ["--extra_options", "hf_token=false", *options]
        runpy.run_path(str(models / "builder.py"), run_name="__main__")
