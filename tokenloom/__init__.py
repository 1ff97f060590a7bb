"""Serve language models on CPUs. These names are the whole public Python interface."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from operators.errors import GenerationError, InvalidRequestError, ModelLoadError
from operators.generation.pipeline import TextGenerationPipeline
from operators.generation.schemas import GeneratedText, TextGenerationInput, TextGenerationOutput
from operators.pipeline import Pipeline

if TYPE_CHECKING:
    from ray.serve import Application

__all__ = [
    "GeneratedText",
    "GenerationError",
    "InvalidRequestError",
    "ModelLoadError",
    "Pipeline",
    "TextGenerationInput",
    "TextGenerationOutput",
    "TextGenerationPipeline",
    "build_app",
]


def build_app(args: Mapping[str, Any]) -> "Application":
    """The Ray Serve application for a server config. Only this loads Ray."""
    from deployments.app import build_app

    return build_app(args)
