import pytest

from deployments.config.keys import as_digests, digest_of, find_key, has_plain_keys, read_keys
from deployments.config.server import ServerConfig
from operators.interface.validation import parse
from tokenloom import InvalidRequestError


def test_entries_are_strings_or_have_a_name_and_a_weight():
    given = ["plain", "hush", {"key": "hush", "name": "ann", "weight": 2}]
    digests = as_digests(given)
    assert digests[2] == {"key": digest_of(b"hush"), "name": "ann", "weight": 2}
    assert (has_plain_keys(given[2:]), has_plain_keys(digests)) == (True, False)
    keys = read_keys(given)
    assert keys == read_keys(digests)
    found = [find_key(key, keys) for key in (b"plain", b"hush")]
    assert [(key.name, key.tenant.weight) for key in found] == [("", 1), ("ann", 2)]
    assert find_key(b"ann", keys) is None


@pytest.mark.parametrize(
    ("entries", "problem"),
    [
        ([{"hush": "ann"}], "must have `key`"),
        ([{"key": "hush", "wieght": 2}], "only `name` and `weight`"),
        ([{"key": 7}], "quote a number"),
        ([{"key": "hush", "name": "a status=200"}], "1 to 64 letters"),
        ([{"key": digest_of(b"hush"), "name": "hush"}], "must not be the key"),
        *(([{"key": "hush", "weight": w}], "0.001 to 1000") for w in (0, "2", True, float("nan"))),
        ([{"key": "hush", "name": "a"}, {"key": "hush", "name": "b"}], "list it once"),
    ],
)
def test_a_bad_entry_is_refused_without_quoting_it(entries, problem):
    with pytest.raises(InvalidRequestError, match=f"api_keys: .*{problem}") as refusal:
        parse(ServerConfig, {"endpoints": [{"task": "chat"}], "api_keys": entries})
    assert "hush" not in str(refusal.value)
