"""The origins of `cors_origins`, in the form in which browsers send them."""

from typing import Annotated

from pydantic import AfterValidator, AnyUrl, BeforeValidator, ValidationError

from operators.validation import as_list

_DEFAULT_PORTS = {"http": 80, "https": 443}


def _as_origin(given: str) -> str:
    if given == "*":
        return given
    problem = ValueError(
        f"{given!r} is not an origin; give a scheme, a host and perhaps a port, as in "
        "'http://localhost:3000', or '*' for all"
    )
    try:
        url = AnyUrl(given)
    except ValidationError:
        raise problem from None
    more = url.username, url.query, url.fragment, (url.path or "").strip("/")
    if not url.host or "*" in url.host or any(more):
        raise problem
    port = "" if url.port == _DEFAULT_PORTS.get(url.scheme) else f":{url.port}"
    return f"{url.scheme}://{url.host}{port}"


Origins = Annotated[
    list[Annotated[str, AfterValidator(_as_origin)]],
    BeforeValidator(lambda given: [] if given is None else as_list(given)),
]
