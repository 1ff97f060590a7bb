"""The options by which a call says when it should run. Generation and the tasks share them."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from operators.graph.remote import TENANT
from operators.interface.validation import Schema, parse
from scheduler.shares import NO_KEY, Tenant

Priority = Annotated[int, Field(ge=-(2**63), lt=2**63)]
# OpenAI's and Anthropic's names. All but "flex" mean the one standard tier.
ServiceTier = Literal[
    "auto", "default", "flex", "standard_only", "scale", "priority", "fast", "ultrafast"
]
PRIORITY_HELP = "Among one key's requests, a lower number goes first."
SERVICE_TIER_HELP = '"flex" runs only on what other requests leave.'

PRIORITY = ContextVar("priority", default=0)  # Of the task's call that is running.


class Scheduling(Schema):
    model_config = ConfigDict(strict=True)

    priority: Priority | None = None
    service_tier: ServiceTier | None = None


def in_tier(tenant: Tenant, service_tier: object) -> Tenant:
    return tenant._replace(is_flex=True) if service_tier == "flex" else tenant


@contextlib.contextmanager
def scheduled(arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Applies the options among a call's arguments to the block, and gives the other arguments."""
    rest = dict(arguments)
    given = parse(Scheduling, {name: rest.pop(name, None) for name in Scheduling.model_fields})
    had_tenant = TENANT.set(in_tier(TENANT.get(NO_KEY), given.service_tier))
    had_priority = PRIORITY.set(PRIORITY.get() if given.priority is None else given.priority)
    try:
        yield rest
    finally:
        TENANT.reset(had_tenant)
        PRIORITY.reset(had_priority)
