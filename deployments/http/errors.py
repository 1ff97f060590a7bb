"""Every failure as an HTTP status and an error object, in OpenAI's form or Anthropic's."""

import logging
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from deployments.metrics import error_counter
from deployments.records import current_record
from operators import errors
from scheduler.session_store import StoreError

logger = logging.getLogger("tokenloom")

# The first that matches gives the status and the code.
_KINDS: list[tuple[type[Exception], int, str | None]] = [
    (errors.UnknownModelError, 404, "model_not_found"),
    (errors.NotFoundError, 404, None),
    (errors.PromptTooLongError, 400, "context_length_exceeded"),
    (errors.InvalidRequestError, 400, None),
    (errors.OverloadedError, 429, "rate_limit_exceeded"),
    (errors.UnavailableError, 503, None),
    (errors.DeadlineError, 504, None),
    (StoreError, 503, None),
    (errors.GenerationError, 500, None),
]
# LiteLLM, and agents that then shorten their history, know this error by these words.
_TOO_LONG = "The prompt is too long: this model's maximum context length is exceeded."
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}


def report(error: Exception) -> tuple[int, dict[str, Any]]:
    """Counts the error, and gives its status and body."""
    status, body = describe(error)
    current_record().status = status
    error_counter().inc(tags={"status": str(status)})
    return status, body


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    status, code, message = _classify(error)
    if code == "context_length_exceeded":
        message = f"{message.rstrip('.')}. {_TOO_LONG}"
    kind = "invalid_request_error" if status < 500 else "server_error"
    param = error.field if isinstance(error, errors.FieldError) else None
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def report_as_anthropic(error: Exception) -> tuple[int, dict[str, Any]]:
    status, body = report(error)
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    described = {"type": kind, "message": body["error"]["message"]}
    if body["error"]["param"] == "thread":  # On this, the SDK's tool runner sends whole histories.
        described["details"] = {"error_code": "thread_unsupported_request"}
    return status, {"type": "error", "error": described}


def status_of(error: Exception) -> int:
    return next((status for kind, status, _ in _KINDS if isinstance(error, kind)), 500)


def _classify(error: Exception) -> tuple[int, str | None, str]:
    if isinstance(error, HTTPException):
        code = "invalid_api_key" if error.status_code == 401 else None
        return error.status_code, code, error.detail
    if isinstance(error, ClientDisconnect):
        return 400, None, "the client left before it had sent the whole body"
    for kind, status, code in _KINDS:
        if isinstance(error, kind):
            # Ray wraps an error from another replica in its traceback.
            return status, code, str(getattr(error, "cause", error))
    logger.error("A request failed", exc_info=error)
    return 500, None, f"{type(error).__name__}; the server's log has the details"
