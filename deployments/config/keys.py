"""API keys. From the moment that a config is read, only their digests exist."""

import hashlib
import hmac
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from scheduler.shares import Tenant

KEYS_VARIABLE = "TOKENLOOM_API_KEYS"
DIGEST_PREFIX = "sha256:"
_LEAST_WEIGHT, _MOST_WEIGHT = 0.001, 1000


@dataclass(frozen=True)
class ApiKey:
    key: str  # Its digest.
    name: str = ""
    weight: float = 1.0

    @property
    def tenant(self) -> Tenant:
        """Its owner is the name under which the key's sessions are stored."""
        return Tenant(self.key.removeprefix(DIGEST_PREFIX)[:16], self.weight)


def digest_of(key: bytes) -> str:
    return DIGEST_PREFIX + hashlib.sha256(key).hexdigest()


def as_digests(entries: Any) -> list[Any]:
    """The entries of `api_keys` in the form in which they were given, with digests for keys."""
    return [
        {**entry, "key": key.key} if isinstance(entry, Mapping) else key.key
        for entry, key in zip(_listed(entries), read_keys(entries), strict=True)
    ]


def read_keys(entries: Any) -> list[ApiKey]:
    """Its errors quote nothing, since they are logged."""
    keys = [_read_entry(entry) for entry in _listed(entries)]
    described = {key for key in keys if key != ApiKey(key.key)}
    if len(described) > len({key.key for key in described}):
        raise ValueError("one key has two names or weights; list it once")
    return keys


def has_plain_keys(entries: Any) -> bool:
    keys = (entry["key"] if isinstance(entry, Mapping) else entry for entry in _listed(entries))
    return not all(key.startswith(DIGEST_PREFIX) for key in keys)


def keys_from_environment() -> list[ApiKey]:
    try:
        return read_keys(os.environ.get(KEYS_VARIABLE, "").replace(",", " ").split())
    except ValueError as error:
        raise ValueError(f"{KEYS_VARIABLE}: {error}") from None


def find_key(given: bytes, keys: Iterable[ApiKey]) -> ApiKey | None:
    """A key may be listed both plainly and with a name or weight, which then counts."""
    digest = digest_of(given)
    found = [key for key in keys if hmac.compare_digest(digest, key.key)]
    return max(found, key=lambda key: key != ApiKey(digest), default=None)


def _listed(entries: Any) -> list[Any]:
    if isinstance(entries, list | tuple):
        return list(entries)
    return [] if entries is None else [entries]


def _read_entry(entry: Any) -> ApiKey:
    fields = entry if isinstance(entry, Mapping) else {"key": entry}
    if "key" not in fields or fields.keys() - {"key", "name", "weight"}:
        raise ValueError("an entry must have `key`, and beside it only `name` and `weight`")
    key, name, weight = fields["key"], fields.get("name"), fields.get("weight")
    if not _matches(r"[!-~]+", key):
        raise ValueError("a key must be a string, of ASCII without spaces; quote a number")
    if key.startswith(DIGEST_PREFIX) and not _matches(r"sha256:[0-9a-fA-F]{64}", key):
        raise ValueError(f"after {DIGEST_PREFIX!r} must come 64 hexadecimal digits")
    digest = key.lower() if key.startswith(DIGEST_PREFIX) else digest_of(key.encode())
    if name is not None and not _matches(r"[\w.@-]{1,64}", name):
        raise ValueError("a name must be a string of 1 to 64 letters, digits and the signs _ . @ -")
    if name and digest_of(name.encode()) == digest:
        raise ValueError("a name goes into logs and metrics, so it must not be the key")
    weight = 1 if weight is None else weight
    if type(weight) not in (int, float) or not _LEAST_WEIGHT <= weight <= _MOST_WEIGHT:
        raise ValueError(f"a weight must be a number from {_LEAST_WEIGHT} to {_MOST_WEIGHT}")
    return ApiKey(digest, name or "", float(weight))


def _matches(pattern: str, value: object) -> bool:
    return isinstance(value, str) and re.fullmatch(pattern, value) is not None
