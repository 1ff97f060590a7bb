"""What can be set when a generation pipeline or endpoint is created."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ByteSize, Field, PositiveFloat, PositiveInt

from operators.errors import ModelLoadError
from operators.generation.options import GenerationConfig
from operators.models.info import PreparedModel
from operators.models.prepare import DEFAULT_PRECISION, Precision, prepare_model
from operators.validation import IGNORED_PIPELINE_OPTIONS, Schema, without_ignored, without_nulls
from scheduler.limits import Limits
from scheduler.sessions import SessionLimits
from scheduler.stores.address import is_url

BatchSize = Annotated[int, Field(ge=1, le=1024)]


def _check_store_place(place: Any) -> str:
    if not isinstance(place, str | os.PathLike) or not (place := os.fspath(place)):
        raise ValueError("must be the path of a SQLite file, or a redis:// URL")
    # Replicas may run in another folder.
    return place if is_url(place) else str(Path(place).expanduser().absolute())


StorePlace = Annotated[str, BeforeValidator(_check_store_place)]


class GenerationSettings(Schema):
    precision: Precision = DEFAULT_PRECISION
    onnx_model_name: str | None = None
    sequence_length: Annotated[int, Field(ge=2)] | None = None
    continuous_batch_sizes: list[BatchSize] = [2, 4, 8, 16]
    kv_cache_memory: ByteSize = ByteSize(2 * 2**30)
    prefix_cache_memory: ByteSize = ByteSize(192 * 2**20)
    max_active_sequences: PositiveInt | None = None
    speculation: bool = True
    step_timeout: PositiveFloat = 300
    prefill_chunk_size: PositiveInt = 128
    max_score_values: PositiveInt | None = None
    num_cores: PositiveInt | None = None
    generation_config: GenerationConfig = None
    force_max_tokens: bool = False
    session_lifetime: PositiveFloat = 24 * 3600
    session_memory: ByteSize = ByteSize(256 * 2**20)
    session_store: StorePlace | None = Field(None, repr=False)
    # DeepSparse chose between engines and graph shapes with these. One engine serves them all.
    engine_type: Literal["deepsparse", "onnxruntime"] = "onnxruntime"
    internal_kv_cache: bool = True
    prompt_sequence_length: PositiveInt = 16
    batch_size: PositiveInt = 1

    @classmethod
    def translate(cls, fields: dict[str, Any]) -> dict[str, Any]:
        fields = without_ignored(fields, (*IGNORED_PIPELINE_OPTIONS, "num_streams"))
        return without_nulls(fields, cls.model_fields)

    @property
    def session_limits(self) -> SessionLimits:
        return SessionLimits(self.session_lifetime, int(self.session_memory))

    def prepare(self, model: str) -> PreparedModel:
        asked_for = self.precision if "precision" in self.model_fields_set else None
        return prepare_model(model, asked_for, self.onnx_model_name)

    def limits_for(self, model: PreparedModel) -> Limits:
        per_token, longest = model.graph.kv_bytes_per_token, model.graph.max_positions
        kv_tokens = self.kv_cache_memory // per_token
        window = self.sequence_length or max(2, min(longest, kv_tokens))
        if window > longest:
            raise ModelLoadError(
                f"sequence_length is {window}, but the model has only {longest} positions; "
                "lower it or leave it out"
            )
        if window > kv_tokens:
            raise ModelLoadError(
                f"kv_cache_memory is {self.kv_cache_memory:d} bytes, but a sequence_length of "
                f"{window} needs {window * per_token}; raise the one or lower the other"
            )
        sizes = tuple(sorted({1, *self.continuous_batch_sizes}))
        return Limits(
            sizes,
            window,
            kv_tokens,
            sequences=self.max_active_sequences or max(64, 4 * sizes[-1]),
            prefix_tokens=self.prefix_cache_memory // per_token if model.can_reuse_prefixes else 0,
        )
