"""Random LoRA adapters that peft saves, and peft as the reference."""

import json
import warnings

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from tests.support.models import load_reference


def save_adapter(folder, base, seed=0, size=0.1, dtype=torch.float32, **options):
    """Every trainable weight is moved, since a new adapter changes nothing."""
    defaults = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        model = get_peft_model(load_reference(base), LoraConfig(**defaults | options))
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.requires_grad:
                    parameter.add_(torch.randn_like(parameter) * size)
        model.to(dtype).save_pretrained(folder)
    return folder


def load_adapted_reference(base, adapter):
    with warnings.catch_warnings(action="ignore"):
        return PeftModel.from_pretrained(load_reference(base), adapter).eval()


def edit_config(adapter, **options):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | options))
