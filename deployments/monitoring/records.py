"""What is known of the request being served. Each layer that learns something notes it here.

It holds no content, since all of it may be logged.
"""

import time
from contextvars import ContextVar
from dataclasses import dataclass, field

CLIENT_LEFT = 499  # As in nginx's logs.


@dataclass(slots=True)
class RequestRecord:
    method: str = ""
    path: str = ""
    route: str | None = None  # The path's pattern.
    headers: dict[str, str] = field(default_factory=dict)  # Only those that name the request.
    owner: str = ""  # It stands for the API key.
    key_name: str = ""
    endpoint: str = ""
    generation_id: str | None = None  # Its name in replies and in `stats`.
    status: int = 200  # If a stream ends with an error, that error's.
    sent_status: int | None = None  # The one in the HTTP reply.
    error: str | None = None  # The kind of its failure.
    param: str | None = None  # The field of the request that was refused.
    setting: str | None = None  # The key of the server's config that refused or ended it.
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    generated_tokens: int = 0
    # Moments, by time.monotonic().
    arrived: float = field(default_factory=time.monotonic)
    submitted: float | None = None  # To the router.
    admitted: float | None = None
    first_token: float | None = None
    ended: float = 0.0

    def phases(self) -> dict[str, tuple[float, float]]:
        """The start and end of each that it reached: queue, prefill and decode."""
        if self.submitted is None:
            return {}
        starts = {"queue": self.submitted, "prefill": self.admitted, "decode": self.first_token}
        reached = {name: start for name, start in starts.items() if start is not None}
        ends = [*list(reached.values())[1:], self.ended]
        return {name: (at, end) for (name, at), end in zip(reached.items(), ends, strict=True)}


_CURRENT: ContextVar[RequestRecord] = ContextVar("record")


def begin_record(method: str, path: str) -> RequestRecord:
    _CURRENT.set(record := RequestRecord(method, path))
    return record


def current_record() -> RequestRecord:
    """Outside a request, one that nobody reads."""
    return _CURRENT.get(None) or RequestRecord()
