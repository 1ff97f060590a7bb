from scheduler.cache.prefixes import Prefixes
from scheduler.messages import Prompt
from scheduler.shares import Tenant

TOKENS = list(range(50))


def names(prefixes):
    return {prefixes.name(length) for length in range(1, 51)}


def test_a_name_covers_the_scope_and_every_token_up_to_its_end():
    own = names(Prefixes.of("a", TOKENS))
    assert len(own) == 50
    assert not own & names(Prefixes.of("b", TOKENS))
    assert len(own & names(Prefixes.of("a", [*TOKENS[:20], 9, *TOKENS[21:]]))) == 20


def test_hashing_goes_on_from_known_digests():
    whole = Prefixes.of("a", TOKENS)
    assert names(Prefixes(TOKENS, whole.digests(1))) == names(whole)


def test_no_salt_can_pass_for_an_owner_or_an_adapter():
    scopes = [{}, {"tenant": Tenant("x")}, {"adapter": "x"}, {"salt": "x"}, {"salt": "\0x"}]
    scopes += [{"tenant": Tenant("x"), "salt": "y"}, {"tenant": Tenant("x"), "adapter": "y"}]
    assert len({Prompt((1,), 0, **scope).digests[0] for scope in scopes}) == len(scopes)
