"""Ministral 8B: Mistral with a window in some of its layers."""

from operators.models.families.mistral import read

__all__ = ["ARCHITECTURE", "read"]

ARCHITECTURE = "MinistralForCausalLM"
