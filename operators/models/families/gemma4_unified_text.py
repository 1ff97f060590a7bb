"""Gemma 4 12B, whose text model is that of the other dense sizes."""

from operators.models.families.gemma4_text import PER_LAYER_OPTIONS, read

__all__ = ["ARCHITECTURE", "PER_LAYER_OPTIONS", "read"]

ARCHITECTURE = "Gemma4UnifiedForCausalLM"
