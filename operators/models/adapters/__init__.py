"""LoRA adapters in PEFT's format, served over the unchanged build of their base model."""
