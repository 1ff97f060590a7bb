"""Serve's cheaper way to call a replica: gRPC, at about half the cost of a Ray call."""

import os
from typing import Any

# gRPC fails on a longer message, and its own default of 4 MiB is too little for scores.
_LIMIT = int(os.environ.get("RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH", 0))


def direct(handle: Any) -> Any:
    """For messages that hold no reference to an object in Ray's store, nor to an actor."""
    return handle.options(_by_reference=False) if _LIMIT >= 2**30 else handle
