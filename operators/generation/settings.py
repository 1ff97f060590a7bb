"""What can be set when a generation pipeline or endpoint is created."""

import os
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ByteSize, Field, PositiveFloat, PositiveInt

from operators.generation.images.reader import ImageLimits
from operators.generation.options import GenerationConfig
from operators.generation.text.adapter_tokenizers import with_adapter_tokenizers
from operators.generation.text.template_choice import read_template, with_template
from operators.interface.errors import ModelLoadError
from operators.interface.image_files import PILLOWS_MAX_PIXELS
from operators.interface.validation import (
    IGNORED_PIPELINE_OPTIONS,
    Revision,
    Schema,
    Text,
    without_ignored,
    without_nulls,
)
from operators.models.adapters.prepare import (
    adapter_to_merge,
    base_of,
    locate_adapters,
    pin_adapter,
    tokenizer_folders,
    with_adapters,
)
from operators.models.info import OWN_ADAPTER, Precision, PreparedModel
from operators.models.pins import pinned
from operators.models.prepare import DEFAULT_PRECISION, prepare_model
from operators.models.source import pin
from operators.stores.address import is_url
from scheduler.cache.prefixes import PAGE_TOKENS
from scheduler.limits import CHUNK_TOKENS, EXPERTS_CHUNK_TOKENS, SHARED_ROWS, Limits
from scheduler.router.sessions import SessionLimits

BatchSize = Annotated[int, Field(ge=1, le=1024)]
_NO_EFFECT = "DeepSparse's. It has no effect."


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _check_store_place(place: Any) -> str:
    if not isinstance(place, str | os.PathLike) or not (place := os.fspath(place)):
        raise ValueError("must be the path of a SQLite file, or a redis:// URL")
    # Replicas may run in another folder.
    return place if is_url(place) else str(Path(place).expanduser().absolute())


ModelName = Annotated[str, Field(min_length=1), BeforeValidator(_path_as_text)]
AdapterName = Annotated[str, Field(pattern=r"^\w[\w./-]*$")]
TemplateChoice = Annotated[Text, BeforeValidator(_path_as_text)]
StorePlace = Annotated[str, BeforeValidator(_check_store_place)]


class GenerationSettings(Schema):
    precision: Precision = Field(DEFAULT_PRECISION, description="The weights' quantization.")
    revision: Revision = None
    onnx_model_name: str | None = Field(None, description="Which ONNX file of the model to run.")
    chat_template: TemplateChoice | None = Field(
        None, description="A Jinja file, its text, or the name of one of the model's own templates."
    )
    adapters: dict[AdapterName, ModelName] = Field(
        {}, description="LoRA adapters by name, each a folder or a hub name."
    )
    base_model: ModelName | None = Field(
        None,
        description="For a model that is an adapter: its base. Default: the one that it names.",
    )
    sequence_length: int | None = Field(
        None, ge=2, description="The context window. Default: the model's, within the KV budget."
    )
    continuous_batch_sizes: list[BatchSize] = Field(
        [2, 4, 8, 16], description="The sizes of decode batches. 1 is always allowed."
    )
    kv_cache_memory: ByteSize = Field(ByteSize(2 * 2**30), description="Each replica's KV budget.")
    prefix_cache_memory: ByteSize | None = Field(
        None, description="The prefix cache's share of it. Default: what is free. 0 is off."
    )
    prefix_cache_disk: ByteSize | None = Field(
        None, description="Disk space on each node for prefixes that outlive memory. Default: off."
    )
    max_active_sequences: PositiveInt | None = Field(
        None, description="For each decode replica. Default: 4 × the largest batch, at least 64."
    )
    speculation: bool = Field(True, description="Speculative decoding, wherever it saves time.")
    draft_model: ModelName | None = Field(
        None, description="A smaller model with the same tokenizer, which drafts tokens too."
    )
    step_timeout: PositiveFloat = Field(300, description="Seconds until a hung engine is replaced.")
    prefill_chunk_size: PositiveInt | None = Field(
        None,
        description="The most prompt and draft tokens in a step. Default: 128; with experts, 512.",
    )
    max_score_values: PositiveInt | None = Field(
        None, description="The most raw logits in a reply. Default: 2^24 served, 2^28 in-process."
    )
    max_images: PositiveInt = Field(ImageLimits().images, description="In one conversation.")
    max_image_pixels: PositiveInt = Field(
        ImageLimits().pixels, le=PILLOWS_MAX_PIXELS, description="A larger image is refused."
    )
    max_image_tokens: PositiveInt = Field(
        2048, description="An image that would take more tokens is scaled down."
    )
    num_cores: PositiveInt | None = Field(None, description="The most cores to use. Default: all.")
    generation_config: GenerationConfig = Field(None, description="Default generation options.")
    force_max_tokens: bool = Field(False, description="The default of `ignore_eos`.")
    session_lifetime: PositiveFloat = Field(
        24 * 3600, description="Seconds that an idle session or a stored response is kept."
    )
    session_memory: ByteSize = Field(
        ByteSize(256 * 2**20), description="For all chat histories and stored responses."
    )
    session_store: StorePlace | None = Field(
        None, repr=False, description="A SQLite file or a Redis URL in which both persist."
    )
    engine_type: Literal["deepsparse", "onnxruntime"] = Field("onnxruntime", description=_NO_EFFECT)
    internal_kv_cache: bool = Field(True, description=_NO_EFFECT)
    prompt_sequence_length: PositiveInt = Field(16, description=_NO_EFFECT)
    batch_size: PositiveInt = Field(1, description=_NO_EFFECT)

    @classmethod
    def translate(cls, fields: dict[str, Any]) -> dict[str, Any]:
        fields = without_ignored(fields, (*IGNORED_PIPELINE_OPTIONS, "num_streams"))
        return without_nulls(fields, cls.model_fields)

    @property
    def session_limits(self) -> SessionLimits:
        return SessionLimits(self.session_lifetime, int(self.session_memory))

    @property
    def image_limits(self) -> ImageLimits:
        return ImageLimits(self.max_images, self.max_image_pixels)

    def pinned(self, model: str) -> tuple[str, Self]:
        """The model and these settings, in a form that means the same on every node."""
        fixed = {
            "chat_template": pinned(read_template)(self.chat_template),
            "revision": None,
            "base_model": None,
            "draft_model": self.draft_model and pin(self.draft_model),
        }
        model = pin(model, self.revision)
        adapters = {name: pin_adapter(name, source) for name, source in self.adapters.items()}
        if base := base_of(model, self.base_model):
            model, adapters[OWN_ADAPTER] = base, model
        return model, self.model_copy(update=fixed | {"adapters": adapters})

    def prepare(self, model: str) -> PreparedModel:
        model, settings = self.pinned(model)  # A mistake in a setting need not wait for a build.
        asked_for = self.precision if "precision" in self.model_fields_set else None
        adapters = locate_adapters(settings.adapters)
        merged = adapter_to_merge(adapters)
        base = prepare_model(model, asked_for, self.onnx_model_name, merged)
        prepared = with_adapters(base, {} if merged else adapters).for_length(self.sequence_length)
        prepared = prepared.for_image_tokens(self.max_image_tokens)
        prepared = with_template(prepared, settings.chat_template)
        return with_adapter_tokenizers(prepared, tokenizer_folders(adapters))

    def limits_for(self, model: PreparedModel) -> Limits:
        layout, longest = model.cache_layout, model.graph.max_positions
        if self.sequence_length and self.sequence_length > longest:
            raise ModelLoadError(
                f"sequence_length is {self.sequence_length}, but the model has only {longest} "
                "positions; lower it or leave it out"
            )
        if self.prefix_cache_disk and not model.is_exact:
            raise ModelLoadError(
                "prefix_cache_disk needs the model as a safetensors checkpoint, not as an ONNX "
                "graph; leave it out"
            )
        kv_bytes = self.kv_cache_memory + -self.kv_cache_memory % (layout.token_bytes * PAGE_TOKENS)
        chunk = self.prefill_chunk_size or CHUNK_TOKENS
        needs = partial(layout.most_bytes, chunk_tokens=chunk)
        fitting = layout.longest_within(kv_bytes, longest, chunk)
        window = self.sequence_length or max(2, fitting)
        if needs(window) > kv_bytes:
            raise ModelLoadError(
                f"kv_cache_memory is {self.kv_cache_memory:d} bytes, but a sequence_length of "
                f"{window} needs {needs(window)}; raise the one or lower the other"
            )
        has_large_chunks = model.has_experts and not self.prefill_chunk_size
        memory = kv_bytes if self.prefix_cache_memory is None else self.prefix_cache_memory
        shares_prefixes = model.can_reuse_prefixes and (memory or self.prefix_cache_disk)
        sizes = tuple(sorted({1, *self.continuous_batch_sizes}))
        return Limits(
            sizes,
            window,
            layout,
            int(kv_bytes),
            sequences=self.max_active_sequences or max(64, 4 * sizes[-1]),
            prefix_bytes=int(memory) if shares_prefixes else None,
            chunk_tokens=window if model.needs_whole_prompts else chunk,
            large_chunk_tokens=EXPERTS_CHUNK_TOKENS if has_large_chunks else 0,
            # A user's graph pads all rows to the longest, and copies their KV when they change.
            shared_rows=SHARED_ROWS if model.is_exact else 0,
        )
