"""The grammar of a tool's arguments, on a tokenizer that has one token for each byte."""

import json

from operators.generation.text.arguments.tool_schemas import ArgumentRules
from operators.generation.text.formats.known import HERMES
from operators.generation.text.grammar import NO_FORCING, Rule
from tests.support.models import EOS
from tests.support.replies import allowed_by
from tests.support.scripted import TOKENIZER, scripted_context

_GRAMMARS = scripted_context().grammars
_RULES = ArgumentRules(_GRAMMARS)
_ENDINGS = [TOKENIZER.encode(ending).ids[0] for ending in '}]"']


def _matcher(parameters, **fields):
    layers = _RULES.of({"name": "f", "parameters": parameters, **fields}, HERMES).layers
    grammars = tuple(f"{NO_FORCING}start: arguments\n{layer}" for layer in layers)
    return _GRAMMARS.start(Rule(grammars, needs_all=True)).result()


def allows(parameters, arguments, **fields):
    """Whether a model could write these arguments, which are a value or its JSON text."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    matcher = _matcher(parameters, **fields)
    for token in TOKENIZER.encode(text).ids:
        if matcher.finished or token not in allowed_by(matcher.mask()):
            return False
        matcher.accept(token)
    return matcher.finished


def random_arguments(parameters, rng, **fields):
    """The text of a model that takes any allowed token, and likes to end strings and lists."""
    matcher, tokens = _matcher(parameters, **fields), []
    while not matcher.finished:
        allowed = [token for token in allowed_by(matcher.mask()) if token != EOS]
        endings = [token for token in _ENDINGS if token in allowed]
        tokens.append(rng.choice(endings if endings and rng.random() < 0.5 else allowed))
        matcher.accept(tokens[-1])
    return TOKENIZER.decode(tokens)
