"""Calls to a deployment's replicas that outlive a replica, and that may take any time."""

import asyncio
import uuid
from collections.abc import Awaitable
from typing import Any

from ray.exceptions import RayActorError

from deployments.transport.router_connection import background
from operators.interface.errors import InvalidRequestError, UnavailableError

# A replica on a node that is cut off gives no error. So a call counts as lost once no replica has
# confirmed it for this long, at each try. The later tries leave time for a replica to start.
PATIENCE_SECONDS = (15.0, 60.0, 60.0)
CONFIRM_EVERY_SECONDS = 3.0


class PatientCaller:
    """The replicas are `PatientCallee`s with a method `answer(id, ...)`."""

    def __init__(self, replicas: Any, stage: str) -> None:
        self._replicas, self._stage = replicas, stage
        self._open: dict[str, tuple[asyncio.Timeout, float]] = {}  # By id, with its patience.
        self._confirming: asyncio.Task[None] | None = None

    async def call(self, *args: object) -> Any:
        """Sends the call again if it is lost, but never because it is slow."""
        for patience in PATIENCE_SECONDS:
            try:
                answer = await self._try(patience, *args)
            except (RayActorError, TimeoutError):
                continue
            if isinstance(answer, InvalidRequestError):
                raise answer
            return answer
        raise UnavailableError(f"no {self._stage} replica answered; try again shortly")

    async def _try(self, patience: float, *args: object) -> Any:
        id = uuid.uuid4().hex
        async with asyncio.timeout(patience) as limit:
            self._open[id] = limit, patience
            if self._confirming is None or self._confirming.done():
                self._confirming = background(self._extend_confirmed_calls())
            try:
                return await self._replicas.answer.remote(id, *args)
            finally:
                del self._open[id]

    async def _extend_confirmed_calls(self) -> None:
        while self._open:
            earlier = set(self._open)
            await asyncio.sleep(CONFIRM_EVERY_SECONDS)
            if earlier.isdisjoint(self._open):
                continue
            confirmed = set().union(*await self._replicas.ask_all("open_calls"))
            for id, (limit, patience) in self._open.items():
                if id in confirmed and not limit.expired():
                    limit.reschedule(asyncio.get_running_loop().time() + patience)


class PatientCallee:
    def __init__(self) -> None:
        self._open_calls: set[str] = set()

    async def open_calls(self) -> set[str]:
        return set(self._open_calls)

    async def _confirming(self, id: str, work: Awaitable[Any]) -> Any:
        """Awaits the work of a call, which counts as open meanwhile."""
        self._open_calls.add(id)
        try:
            return await work
        except InvalidRequestError as refusal:
            return refusal  # Serve would log a raised one, and it may quote the request.
        finally:
            self._open_calls.remove(id)
