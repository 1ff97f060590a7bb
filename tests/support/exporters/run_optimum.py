"""Exports checkpoints with Optimum. It runs in a process of its own."""

import json
import shutil
import sys
from pathlib import Path

from optimum.exporters.onnx import export, main_export
from optimum.exporters.onnx.model_configs import GPT2OnnxConfig
from optimum.onnx import merge_decoders
from transformers import AutoModelForCausalLM


def export_merged(checkpoint, folder):
    """Older releases did this by default: a graph for prompts and one for steps, under an If."""
    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    model.config.save_pretrained(folder)
    halves = [folder / "decoder_model.onnx", folder / "decoder_with_past_model.onnx"]
    for path, has_past in zip(halves, (False, True), strict=True):
        config = GPT2OnnxConfig(
            model.config, task="text-generation", use_past=True, use_past_in_inputs=has_past
        )
        export(model, config, path)
    merge_decoders(*halves, save_path=folder / "decoder_model_merged.onnx")


for checkpoint, folder, task in json.loads(sys.argv[1]):
    if task == "merged":
        export_merged(checkpoint, Path(folder))
    else:
        main_export(checkpoint, folder, task=task, do_validation=False)
    # This transformers cannot read a tokenizer that a newer one saved, so it leaves it out.
    for path in Path(checkpoint).glob("tokenizer*"):
        shutil.copy(path, folder)
