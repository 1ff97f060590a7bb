"""Whose request a full queue refuses."""

from collections.abc import Sequence
from typing import NamedTuple

from scheduler.shares import Tenant


class Queued(NamedTuple):
    """Some requests of one tenant. Their bytes stand for their tokens, which are not known yet."""

    tenant: Tenant
    requests: int
    size: int


def has_place(tenant: Tenant, size: int, queued: Sequence[Queued], limit: int) -> bool:
    """`queued` is what the queue has beside the new request, of `size` bytes.

    A full queue still takes a tenant that is within its share of the places or of the bytes. It
    then grows beyond the limit for a while, since a stream that has begun cannot get a 429.
    """
    rivals = [each for each in queued if each.tenant.is_flex <= tenant.is_flex]
    if sum(each.requests for each in rivals) < limit:
        return True
    own = [each for each in rivals if each.tenant == tenant]
    requests = sum(each.requests for each in own)
    part = tenant.fair_part(each.tenant for each in rivals)
    own_size, all_size = (size + sum(each.size for each in some) for some in (own, rivals))
    return requests < part * limit or (requests < limit and own_size < part * all_size)
