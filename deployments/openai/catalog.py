"""Finds the endpoint that a request's `model` names."""

import time
from collections.abc import Mapping
from typing import Any

from deployments.config.server import ServerConfig
from deployments.endpoints.base import Endpoint
from deployments.endpoints.generation import GenerationEndpoint
from deployments.http.openapi import Ability
from operators.interface.errors import FieldError, UnknownModelError, unknown_name
from operators.tasks.pipelines.embeddings import EmbeddingInput
from operators.tasks.pipelines.rerank import RerankInput


class ModelCatalog:
    def __init__(self, config: ServerConfig, endpoints: Mapping[str, Endpoint]) -> None:
        self._model_of = {str(e.name): e.model.removeprefix("hf:") for e in config.endpoints}
        self.generators = {n: e for n, e in endpoints.items() if isinstance(e, GenerationEndpoint)}
        self._parent_of: dict[str, str] = {}  # An adapter is a model of its own to a client.
        for endpoint in config.endpoints:
            if parent := self.generators.get(str(endpoint.name)):
                for name, source in endpoint.adapters.items():
                    self.generators[name] = parent.with_adapter(name)
                    self._model_of[name] = str(source).removeprefix("hf:")
                    self._parent_of[name] = str(endpoint.name)
        self.embedders = {n: e for n, e in endpoints.items() if e.input_schema is EmbeddingInput}
        self.rerankers = {n: e for n, e in endpoints.items() if e.input_schema is RerankInput}
        self._meant_by = {alias: str(e.name) for e in config.endpoints for alias in e.aliases}
        self._created = int(time.time())

    def names_by_ability(self) -> dict[Ability, list[str]]:
        return {
            "any": [*self.generators, *self.embedders, *self.rerankers],
            "generation": list(self.generators),
            "chat": [n for n, e in self.generators.items() if e.tokenizer_info["chat_template"]],
            "embeddings": list(self.embedders),
            "rerank": list(self.rerankers),
        }

    async def cards(self) -> list[dict[str, Any]]:
        """Generating models come first, since load generators take the first one."""
        windows: dict[str, int | None] = {
            name: endpoint.window for name, endpoint in self.generators.items()
        }
        for name, endpoint in (self.embedders | self.rerankers).items():
            windows[name] = (await endpoint.metadata()).get("sequence_length")
        card = {"object": "model", "created": self._created, "owned_by": "tokenloom"}
        aliases = [(alias, name) for alias, name in self._meant_by.items() if name in windows]
        return [
            {
                "id": id,
                **card,
                "root": self._model_of[name],
                "parent": self._parent_of.get(name),
                "max_model_len": windows[name],
            }
            for id, name in (*zip(windows, windows, strict=True), *aliases)
        ]

    async def card(self, model: str) -> dict[str, Any]:
        cards = {card["id"]: card for card in await self.cards()}
        named = {id: card for id, card in cards.items() if id not in self._meant_by}
        return cards.get(model) or cards[self.find(model, named)]

    def generator(self, model: str | None) -> tuple[str, GenerationEndpoint]:
        """Also gives the name that a reply states."""
        name = self.find(model, self.generators)
        return model or name, self.generators[name]

    def find(self, model: str | None, suitable: Mapping[str, object]) -> str:
        """An endpoint's name. Without `model`, it is the first that suits the route."""
        if model is None:
            named = list(suitable)
        else:
            plain = model.removeprefix("hf:")
            named = [name for name in self._model_of if name == self._meant_by.get(model, model)]
            named += [name for name, own in self._model_of.items() if plain in _names(own)]
        for name in named:
            if name in suitable:
                return name
        if not suitable:
            raise UnknownModelError("model", "this server has no model for this route")
        if named:
            raise FieldError(
                "model", f"{model!r} does not serve this route; use one of: {', '.join(suitable)}"
            )
        known = [*suitable, *(self._model_of[name] for name in suitable)]
        raise UnknownModelError("model", unknown_name("model", model, set(known)))


def _names(model: str) -> tuple[str, str]:
    """A client may leave out the revision."""
    return model, model.partition("@")[0]
