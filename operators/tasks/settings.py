"""What can be set when any of these tasks is created."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from operators.validation import IGNORED_PIPELINE_OPTIONS, Schema, without_ignored, without_nulls


class EngineSettings(Schema):
    ignored: ClassVar[tuple[str, ...]] = IGNORED_PIPELINE_OPTIONS

    onnx_model_name: str | None = None
    max_batch_size: Annotated[int, Field(ge=1, le=1024)] = 16
    num_cores: PositiveInt | None = None
    num_streams: Annotated[int, Field(ge=1, le=256)] = 1
    # DeepSparse compiled a graph for exactly this size. Here it can only raise max_batch_size.
    batch_size: PositiveInt = 1
    engine_type: Literal["deepsparse", "onnxruntime"] = "onnxruntime"

    @classmethod
    def translate(cls, fields: dict[str, Any]) -> dict[str, Any]:
        fields = without_ignored(fields, cls.ignored)
        # For that one, None is a choice of its own.
        return without_nulls(fields, cls.model_fields.keys() - {"emb_extraction_layer"})


def _longest(lengths: Any) -> Any:
    # DeepSparse took a list as buckets. Rows are padded only a little here, so none are needed.
    is_buckets = isinstance(lengths, list | tuple) and all(type(n) is int for n in lengths)
    return max(lengths, default=None) if is_buckets else lengths


class TextSettings(EngineSettings):
    sequence_length: Annotated[PositiveInt | None, BeforeValidator(_longest)] = None
