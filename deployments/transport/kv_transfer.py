"""Moves a handoff's KV through Ray's object store. The router passes on only a ticket for it."""

import asyncio
import pickle
from dataclasses import replace

import ray
from ray.exceptions import RayError

from deployments.transport.message_stream import SILENCE_SECONDS
from scheduler.messages import Handoff, Job

# The router passes a handoff on at once, and a decode replica waits SILENCE_SECONDS at most.
_KEEP_SECONDS = SILENCE_SECONDS + 2


def with_ticket(handoff: Handoff) -> Handoff:
    reference = ray.put(handoff.kv)
    ticket = ray.cloudpickle.dumps(reference)
    # Ray cannot follow a pickled reference, and would keep its object for ever.
    # The timer holds it instead.
    ray.get_runtime_context().worker.core_worker.remove_object_ref_reference(reference)
    asyncio.get_running_loop().call_later(_KEEP_SECONDS, lambda: reference)
    return replace(handoff, kv=ticket)


async def with_kv(job: Job) -> Job:
    if job.handoff is None:
        return job
    try:
        kv = await asyncio.wait_for(pickle.loads(job.handoff.kv), SILENCE_SECONDS)
        return replace(job, handoff=replace(job.handoff, kv=kv))
    except (RayError, TimeoutError):  # It is lost with its prefill replica, and is computed again.
        return replace(job, handoff=None)
