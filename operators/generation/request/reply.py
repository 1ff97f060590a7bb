"""Turns a request's updates into what its caller gets: one output, or a stream of chunks."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

import numpy as np

from operators.errors import GenerationError, UnavailableError
from operators.generation.engine.scores import Scores
from operators.generation.request.schemas import (
    ChatInput,
    ChatOutput,
    GeneratedText,
    TextGenerationInput,
    TextGenerationOutput,
)
from scheduler.messages import Request, Update


class Reply:
    def __init__(
        self,
        inp: TextGenerationInput,
        request: Request,
        untruncated: Sequence[Sequence[int]],
        *,
        window: int,
        pad_id: int,
    ) -> None:
        self.request = request
        self._input = inp
        # For each sequence, in the order of the output: the updates not yet streamed.
        self._updates: list[list[Update]] = [
            [] for _ in range(len(request.prompts) * request.copies)
        ]
        self._unfinished = len(self._updates)
        self._now_streaming = 0
        self._shared: dict[str, Any] = {
            "id": request.id,
            "prompts": inp.prompt or [[m.as_dict() for m in each] for each in inp.messages or ()],
            "prompt_tokens": [len(prompt.tokens) for prompt in request.prompts],
            "cached_tokens": [0] * len(request.prompts),
        }
        if inp.return_input_tokens:
            width = window if inp.fixed_sequences_length else 0
            self._shared["input_tokens"] = _input_tokens(request, width, pad_id)
        if inp.fixed_sequences_length:
            pairs = zip(untruncated, request.prompts, strict=True)
            self._shared["truncated_tokens"] = [len(a) - len(b.tokens) for a, b in pairs]

    @property
    def done(self) -> bool:
        return self._unfinished == 0

    def add(self, updates: Iterable[Update]) -> list[TextGenerationOutput]:
        """Returns the chunks that can be streamed now, one for each token."""
        ready = []
        for update in updates:
            if update.error:
                raise failure_of(update)
            self._unfinished -= update.is_last
            if update.cached_tokens and update.sequence.copy == 0:
                self._shared["cached_tokens"][update.sequence.prompt] = update.cached_tokens
            if self._input.streaming and self._input.interleave:
                ready.append(update)
            else:
                prompt, copy = update.sequence.prompt, update.sequence.copy
                self._updates[prompt * self.request.copies + copy].append(update)
        if self._input.streaming:
            ready += self._next_in_order()
        return [self._chunk(update) for update in ready]

    def output(self) -> TextGenerationOutput:
        texts = [_joined(updates) for updates in self._updates]
        longest = max(len(text.score) if text.score is not None else 0 for text in texts)
        for text in texts:
            if text.score is not None:
                text.score = np.pad(text.score, [(0, longest - len(text.score)), (0, 0)])
        copies = self.request.copies
        nested = [texts[start : start + copies] for start in range(0, len(texts), copies)]
        return self._output(texts if copies == 1 else nested)

    def _next_in_order(self) -> list[Update]:
        ready: list[Update] = []
        while self._now_streaming < len(self._updates):
            waiting, self._updates[self._now_streaming] = self._updates[self._now_streaming], []
            ready += waiting
            if not (waiting and waiting[-1].is_last):
                break
            self._now_streaming += 1
        return ready

    def _chunk(self, update: Update) -> TextGenerationOutput:
        text = _joined([update])
        if text.score is not None:
            text.score = text.score[None]  # DeepSparse streams scores as [1, rows, vocabulary].
        return self._output([text])

    def _output(self, generations: Any) -> TextGenerationOutput:
        fields = {"created": datetime.now(), "generations": generations, **self._shared}
        if not isinstance(self._input, ChatInput):
            return TextGenerationOutput(**fields)
        ids = self._input.session_ids or []
        return ChatOutput(
            session_ids=[ids[generation.prompt_index] for generation in generations],
            sequences=[generation.text for generation in generations],
            **fields,
        )


def failure_of(update: Update) -> GenerationError:
    kind = UnavailableError if update.is_outage else GenerationError
    return kind(f"generation failed: {update.error}")


def _joined(updates: list[Update]) -> GeneratedText:
    last = updates[-1]
    text = GeneratedText(
        text="".join(update.text for update in updates),
        finished=last.is_last,
        finished_reason=last.finish_reason,
        token_ids=[update.token for update in updates if update.token is not None],
        prompt_index=last.sequence.prompt,
        sequence_index=last.sequence.copy,
    )
    if last.scores is not None:
        scores = Scores.joined([update.scores for update in updates])
        if scores.logits.shape[1]:
            text.score = scores.logits
        if scores.logprobs.shape[1]:
            text.logprobs = scores.logprobs[:, 0].tolist()
            tops = zip(scores.top_ids.tolist(), scores.logprobs[:, 1:].tolist(), strict=True)
            text.top_logprobs = [list(zip(*top, strict=True)) for top in tops]
    return text


def _input_tokens(request: Request, min_width: int, pad_id: int) -> dict[str, np.ndarray]:
    rows = [prompt.tokens for prompt in request.prompts for _ in range(request.copies)]
    ids = np.full((len(rows), max(min_width, *map(len, rows))), pad_id, np.int64)
    mask = np.zeros_like(ids)
    for index, tokens in enumerate(rows):
        ids[index, -len(tokens) :] = tokens
        mask[index, -len(tokens) :] = 1
    return {"input_ids": ids, "attention_mask": mask}
