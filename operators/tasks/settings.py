"""The settings that all tasks but text generation share."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from operators.interface.validation import (
    IGNORED_PIPELINE_OPTIONS,
    Revision,
    Schema,
    without_ignored,
    without_nulls,
)


class EngineSettings(Schema):
    ignored: ClassVar[tuple[str, ...]] = IGNORED_PIPELINE_OPTIONS

    revision: Revision = None
    onnx_model_name: str | None = Field(None, description="The ONNX file. Default: `model.onnx`.")
    max_batch_size: int = Field(16, ge=1, le=1024, description="The most rows in a batch.")
    num_cores: PositiveInt | None = Field(None, description="The most cores to use. Default: all.")
    num_streams: int = Field(1, ge=1, le=256, description="Batches that run at once.")
    batch_size: PositiveInt = Field(1, description="Raises `max_batch_size` if it is larger.")
    engine_type: Literal["deepsparse", "onnxruntime"] = Field(
        "onnxruntime", description="DeepSparse's. It has no effect."
    )

    @classmethod
    def translate(cls, fields: dict[str, Any]) -> dict[str, Any]:
        fields = without_ignored(fields, cls.ignored)
        # None means unset, except for emb_extraction_layer.
        return without_nulls(fields, cls.model_fields.keys() - {"emb_extraction_layer"})


def _longest(lengths: Any) -> Any:
    # DeepSparse took a list of length buckets. Padding is dynamic here, so the longest suffices.
    is_buckets = isinstance(lengths, list | tuple) and all(type(n) is int for n in lengths)
    return max(lengths, default=None) if is_buckets else lengths


class TextSettings(EngineSettings):
    sequence_length: Annotated[PositiveInt | None, BeforeValidator(_longest)] = Field(
        None, description="For texts: the most tokens in a row. Default: the model's limit."
    )
    precision: Literal["float32", "int8"] = Field(
        "float32", description="For texts: that of a graph that tokenloom builds."
    )
