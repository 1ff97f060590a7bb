"""`/v1/completions`."""

from collections.abc import Sequence

from starlette.responses import Response

from deployments.endpoints.generation import GenerationEndpoint
from deployments.openai.reply import Json, finish_reason, respond, token_text
from deployments.openai.schemas import CompletionBody
from operators.generation.request.schemas import GeneratedText, TextGenerationOutput, as_prompt_list

_DEFAULT_MAX_TOKENS = 16
_LOGPROB_LISTS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


async def complete(body: CompletionBody, model: str, endpoint: GenerationEndpoint) -> Response:
    scored = body.logprobs is not None
    request = body.native_options() | {
        "prompt": body.prompt,
        "max_new_tokens": _DEFAULT_MAX_TOKENS if body.max_tokens is None else body.max_tokens,
        # Scorers tell whether a token was the greedy one by finding the best in its map.
        "logprobs": max(1, body.logprobs or 0) if scored else None,
        "include_prompt_logits": body.echo and scored,
        "return_input_tokens": body.echo,
    }
    spellings = await endpoint.spellings() if scored or body.echo else []
    return await respond(body, model, endpoint.generate(request), _Completions(body, spellings))


class _Completions:
    id_prefix = "cmpl"
    object_name = chunk_name = "text_completion"

    def __init__(self, body: CompletionBody, spellings: Sequence[bytes]) -> None:
        self._body, self._spellings = body, spellings
        self._offsets: dict[int, int] = {}  # For each choice that has begun.

    def opening(self) -> list[Json]:
        return []

    def add(self, index: int, piece: GeneratedText, chunk: TextGenerationOutput) -> list[Json]:
        text, tokens = piece.text, piece.token_ids
        if index not in self._offsets and chunk.input_tokens:
            length = chunk.prompt_tokens[piece.prompt_index]
            echoed = chunk.input_tokens["input_ids"][index, -length:].tolist()
            prompt = as_prompt_list(self._body.prompt)[piece.prompt_index]
            if not isinstance(prompt, str):
                prompt = b"".join(self._spellings[t] for t in echoed).decode(errors="replace")
            text, tokens = prompt + text, echoed + tokens
            # A BOS or a leading space that the tokenizer added is not in the echoed text.
            self._offsets[index] = len(prompt) - sum(map(self._characters, echoed))
        self._offsets.setdefault(index, 0)
        logprobs = None if piece.logprobs is None else self._logprobs(index, tokens, piece)
        if not (text or logprobs or piece.finished):
            return []
        reason = finish_reason(piece)
        return [{"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}]

    def join(self, streamed: list[Json]) -> Json:
        whole = streamed[-1] | {"text": "".join(part["text"] for part in streamed)}
        if whole["logprobs"]:
            whole["logprobs"] = {
                name: [item for part in streamed for item in part["logprobs"][name]]
                for name in _LOGPROB_LISTS
            }
        return whole

    def _logprobs(self, index: int, tokens: list[int], piece: GeneratedText) -> Json:
        own, tops = piece.logprobs or [], piece.top_logprobs or []
        unscored = [None] * (len(tokens) - len(own))  # Nothing predicts a prompt's first token.
        maps = [
            self._best_of_each_text([*top, (token, logprob)])
            for token, logprob, top in zip(tokens[len(unscored) :], own, tops, strict=True)
        ]
        offsets = []
        for token in tokens:
            offsets.append(max(0, self._offsets[index]))
            self._offsets[index] += self._characters(token)
        texts = [token_text(self._spellings[token]) for token in tokens]
        lists = (texts, [*unscored, *own], [*unscored, *maps], offsets)
        return dict(zip(_LOGPROB_LISTS, lists, strict=True))

    def _characters(self, token: int) -> int:
        """A character is counted at its first byte."""
        return sum(byte & 0xC0 != 0x80 for byte in self._spellings[token])

    def _best_of_each_text(self, best_first: list[tuple[int, float]]) -> dict[str, float]:
        best: dict[str, float] = {}
        for token, logprob in best_first:
            best.setdefault(token_text(self._spellings[token]), logprob)
        return best
