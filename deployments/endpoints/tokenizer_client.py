"""The ingress's client of an endpoint's tokenizer replicas."""

from typing import Any

from deployments.endpoints.large_bodies import request_size
from deployments.transport.patient_calls import PatientCaller


class TokenizerClient:
    def __init__(self, replicas: Any) -> None:
        self._caller = PatientCaller(replicas, "tokenizer")

    async def ask(self, method: str, *args: object) -> Any:
        return await self._caller.call(request_size(), method, *args)
