"""Ranks documents for a query with a model that reads each document beside the query."""

from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from operators.graph.operator import Operator
from operators.graph.state import InferenceState
from operators.interface.errors import FieldError, ModelLoadError, PromptTooLongError
from operators.interface.validation import Text, Utf8
from operators.models.encoder.families.text import JUDGE, SEQUENCE_LABELS
from operators.tasks.engine import limit_remote_rows
from operators.tasks.pipelines.base import LoadedModel, TaskPipeline, sigmoid, top_indices
from operators.tasks.pipelines.judge import JudgePrompt
from operators.tasks.pipelines.prompts import Prompts
from operators.tasks.preprocessing.text import TextEncoder, Truncation, windows, with_state
from operators.tasks.runtime.batcher import Row
from operators.tasks.runtime.packed_model import BuiltFiles
from operators.tasks.settings import TextSettings

_OVERLAP = 64  # Tokens that a document's windows share, so that a sentence is whole in one.


class RerankSettings(TextSettings):
    instruction: str | None = Field(
        None,
        description="For a decoder: what makes a document relevant. "
        "Default: the model's default prompt, or a web search's.",
    )


class RerankInput(Truncation):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"query": "Who purrs?", "documents": ["Dogs.", "Cats."]}]}
    )

    query: Text
    documents: list[Utf8]
    instruction: Utf8 | None = Field(None, description="Replaces the setting of this name.")
    top_n: PositiveInt | None = Field(None, description="The length of `ranking`. Default: all.")
    max_tokens_per_query: PositiveInt | None = Field(None, description="Cuts the query.")
    max_tokens_per_doc: PositiveInt | None = Field(None, description="Cuts each document.")
    max_chunks_per_doc: PositiveInt | None = Field(
        None, description="The most windows read of each document. Default: all."
    )


class RerankOutput(BaseModel):
    ranking: list[int] = Field(description="The documents' indexes, the most relevant first.")
    scores: list[float] = Field(description="From 0 to 1, in the order of the documents.")
    logits: list[float] = Field(description="The scores before the sigmoid.")
    prompt_tokens: list[int] = Field(description="What the model read for each document.")
    truncated_tokens: list[int] | None = Field(
        None, description="If any were cut: how many tokens each document and the query lost."
    )


class EncodePairs(Operator):
    input_schema = RerankInput

    def __init__(self, model: LoadedModel, settings: RerankSettings) -> None:
        self._text, self._judge = model.text, None
        self._prompt = Prompts(model.files, {}).default
        if isinstance(model.files, BuiltFiles) and model.files.facts.head == JUDGE:
            self._judge = JudgePrompt(model.files, model.text, settings.instruction or self._prompt)
        self._encoder(settings.instruction)  # It refuses an instruction that no call could use.

    def run(self, inp: RerankInput) -> tuple[list[Row], dict[str, Any]]:
        limit_remote_rows("documents", len(inp.documents))
        text = self._encoder(inp.instruction)
        if self._judge:
            question, passages = self._judge.spaced(inp.query, inp.documents)
        else:
            question, passages = self._prompt + inp.query, inp.documents
        whole_query, *wholes = text.token_ids([question, *passages])
        query = inp.cut(whole_query, inp.max_tokens_per_query)
        documents = [inp.cut(whole, inp.max_tokens_per_doc) for whole in wholes]
        spans = [
            self._spans(inp, text.room(2), len(query), len(document)) for document in documents
        ]
        limit_remote_rows("documents", sum(map(len, spans)))
        rows, truncated = [], []
        for whole, document, own in zip(wholes, documents, spans, strict=True):
            parts = (document[span.start : span.stop] for span in own)
            rows += [text.build_row(query, part, truncation=inp) for part in parts]
            unread = len(whole_query) - len(query) + len(whole) - own[-1].stop
            truncated.append(unread + rows[-1].truncated_tokens)
        arrays, state = with_state(rows)
        state |= {"window_counts": list(map(len, spans)), "top_n": inp.top_n}
        return arrays, state | {"truncated_tokens": truncated if any(truncated) else None}

    def _encoder(self, instruction: str | None) -> TextEncoder:
        if self._judge:
            return self._judge.encoder(instruction)
        if instruction:
            raise FieldError(
                "instruction", "only a decoder such as Qwen3-Reranker reads one; leave it out"
            )
        return self._text

    def _spans(self, inp: RerankInput, room: int, query: int, document: int) -> list[range]:
        """The parts of a document that each get a row. The arguments are lengths in tokens."""
        if inp.truncate_prompt_tokens or query + document <= room:
            return [range(document)]
        if query > room // 2:
            limit = max(room // 2, room - document)
            raise PromptTooLongError(
                "query",
                f"has {query} tokens, and beside a document of {document} the limit is "
                f"{limit}; shorten it, or set max_tokens_per_query",
                query,
                limit,
            )
        size = room - query
        return windows(document, size, min(_OVERLAP, size // 4))[: inp.max_chunks_per_doc]


class RankDocuments(Operator):
    output_schema = RerankOutput

    def __init__(self, model: LoadedModel, settings: TextSettings) -> None:
        self._logits = model.output("logits", ("batch", "labels"))
        shape = model.onnx.outputs[self._logits].shape
        labels = (shape[-1] if shape else None) or len(model.labels)
        if labels > 2:
            raise ModelLoadError(
                f"{model.onnx.path} has {labels} labels, and a reranker has one, or two of which "
                "the second means relevant; use the task 'text_classification', or another model"
            )

    def run(self, rows: list[Row], inference_state: InferenceState) -> RerankOutput:
        row_logits = [_relevance(row[self._logits]) for row in rows]
        lengths = [text.length for text in inference_state.get_state("text_rows")]
        best, tokens, start = [], [], 0
        for count in inference_state.get_state("window_counts"):
            best.append(max(row_logits[start : start + count]))
            tokens.append(sum(lengths[start : start + count]))
            start += count
        logits = np.array(best)
        return RerankOutput(
            ranking=top_indices(logits, inference_state.get_state("top_n") or len(best)),
            scores=sigmoid(logits).tolist(),
            logits=best,
            prompt_tokens=tokens,
            truncated_tokens=inference_state.get_state("truncated_tokens"),
        )


def _relevance(logits: np.ndarray) -> float:
    """With two labels, the sigmoid of this is the second one's softmax."""
    return float(logits[1] - logits[0] if len(logits) == 2 else logits[0])


class RerankPipeline(TaskPipeline):
    settings_schema = RerankSettings
    head = SEQUENCE_LABELS
    encode = EncodePairs
    decode = RankDocuments

    @classmethod
    def built_heads(cls) -> tuple[str, ...]:
        return cls.head, JUDGE
