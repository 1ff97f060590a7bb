"""The ingress's access to the responses in an endpoint's session store."""

import contextlib
import hashlib
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

from operators.graph.remote import TENANT, owned
from operators.interface.errors import UnavailableError


class StoredResponses:
    """Each caller reaches only those of its own API key. A record is opaque text here."""

    def __init__(
        self, endpoint: str, ask_router: Callable[..., Awaitable[Any]], max_bytes: int
    ) -> None:
        # A response is retrieved without naming a model, so its id tells which store has it.
        self._prefix = f"resp_{hashlib.sha256(endpoint.encode()).hexdigest()[:8]}"
        self._ask, self.max_bytes = ask_router, max_bytes

    def new_id(self) -> str:
        return self._prefix + secrets.token_hex(16)

    def issued(self, id: str) -> bool:
        return id.startswith(self._prefix)

    async def put(self, id: str, record: str) -> None:
        # A stream outlives its router, so its last step must too.
        with contextlib.suppress(UnavailableError):
            await self._ask("put_response", owned(TENANT.get().owner, id), record)
            return
        await self._ask("put_response", owned(TENANT.get().owner, id), record)

    async def get(self, id: str) -> str | None:
        record: str | None = await self._ask("get_response", owned(TENANT.get().owner, id))
        return record

    async def delete(self, id: str) -> bool:
        return bool(await self._ask("delete_response", owned(TENANT.get().owner, id)))
