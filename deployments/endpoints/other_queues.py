"""An endpoint's queues in the other ingress replicas, which count against the same limit."""

import asyncio
import contextlib

from ray.exceptions import RayActorError

from deployments.ray_internals.replicas import call_replica
from deployments.transport.roster import roster
from scheduler.router.queue_limit import Queued
from scheduler.shares import NO_KEY

_ANSWER_SECONDS = 1


class OtherQueues:
    """While every replica is within an equal share of the limit, none has to ask. One that goes
    beyond its share tells the others as it asks, and from then on they ask too."""

    def __init__(self, endpoint: str, limit: int) -> None:
        self._endpoint, self._limit = endpoint, limit
        self.lengths: dict[str, int] = {}  # By replica, as last heard.

    async def queued(self, own_length: int) -> list[Queued]:
        """What the others have, or nothing if all queues together are surely within the limit."""
        others = [peer.name for peer in roster.peers()]
        share = self._limit // (len(others) + 1)
        # One that has not been heard yet may be beyond its share.
        self.lengths = {name: self.lengths.get(name, share + 1) for name in others}
        if not others or max([own_length, *self.lengths.values()]) <= share:
            return []
        queues = await asyncio.gather(*(self._ask(name, own_length, share) for name in others))
        return [each for queue in queues for each in queue]

    async def _ask(self, other: str, own_length: int, share: int) -> list[Queued]:
        # If it is dead or cut off, later requests need not wait for it again.
        queue = [Queued(NO_KEY, share, 0)]
        with contextlib.suppress(RayActorError, TimeoutError):
            async with asyncio.timeout(_ANSWER_SECONDS):
                told = self._endpoint, roster.me.name, own_length
                queue = await call_replica(other, "exchange_queue_lengths", *told)
        self.lengths[other] = sum(each.requests for each in queue)
        return queue
