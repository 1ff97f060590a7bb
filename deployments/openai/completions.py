"""`/v1/completions`."""

from collections.abc import Sequence

from starlette.responses import Response

from deployments.endpoints.generation import GenerationEndpoint
from deployments.openai.reply import Json, finish_reason, respond, token_text
from deployments.openai.schemas import DEFAULTS, CompletionBody
from operators.generation.engine.scores import Scores
from operators.generation.request.events import Completion, Started
from operators.generation.request.request import GenerationRequest
from operators.generation.request.schemas import as_prompt_list

_DEFAULTS = DEFAULTS.model_copy(update={"max_new_tokens": 16})


async def complete(body: CompletionBody, model: str, endpoint: GenerationEndpoint) -> Response:
    scored = body.logprobs is not None
    request = GenerationRequest(
        prompts=as_prompt_list(body.prompt),
        # Evaluation tools tell whether a token was the greedy one by finding the best in its map.
        options=body.options(body.max_tokens, max(1, body.logprobs or 0) if scored else None),
        defaults=_DEFAULTS,
        score_prompt=body.echo and scored,
        echo_prompt=body.echo,
    )
    writer = _CompletionWriter(body, await endpoint.spellings() if scored or body.echo else [])
    return await respond(body, model, endpoint.generate(request), writer.choices)


class _CompletionWriter:
    def __init__(self, body: CompletionBody, spellings: Sequence[bytes]) -> None:
        self._body, self._spellings = body, spellings
        self._offsets: dict[int, int] = {}  # For each choice that has begun.

    def choices(self, completion: Completion, started: Started) -> list[Json]:
        index, text, tokens = completion.sequence, completion.text, completion.token_ids
        if self._body.echo and index not in self._offsets:
            echoed = started.prompts[index // started.copies]
            prompt = as_prompt_list(self._body.prompt)[index // started.copies]
            if not isinstance(prompt, str):
                prompt = b"".join(self._spellings[t] for t in echoed).decode(errors="replace")
            text, tokens = prompt + text, [*echoed, *tokens]
            # A BOS or a leading space that the tokenizer added is not in the echoed text.
            self._offsets[index] = len(prompt) - sum(map(self._characters, echoed))
        self._offsets.setdefault(index, 0)
        logprobs = None if self._body.logprobs is None else self._logprobs(tokens, completion)
        reason = finish_reason(completion)
        choice = {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}
        return [choice] if text or logprobs or reason else []

    def _logprobs(self, tokens: list[int], completion: Completion) -> Json:
        index, (own, tops) = completion.sequence, Scores.joined(completion.scores).as_lists()
        unscored = [None] * (len(tokens) - len(own))  # Nothing predicts a prompt's first token.
        maps = [
            self._best_of_each_text([*top, (token, logprob)])
            for token, logprob, top in zip(tokens[len(unscored) :], own, tops, strict=True)
        ]
        offsets = []
        for token in tokens:
            offsets.append(max(0, self._offsets[index]))
            self._offsets[index] += self._characters(token)
        return {
            "tokens": [token_text(self._spellings[token]) for token in tokens],
            "token_logprobs": [*unscored, *own],
            "top_logprobs": [*unscored, *maps],
            "text_offset": offsets,
        }

    def _characters(self, token: int) -> int:
        """A character is counted at its first byte."""
        return sum(byte & 0xC0 != 0x80 for byte in self._spellings[token])

    def _best_of_each_text(self, best_first: list[tuple[int, float]]) -> dict[str, float]:
        best: dict[str, float] = {}
        for token, logprob in best_first:
            best.setdefault(token_text(self._spellings[token]), logprob)
        return best
