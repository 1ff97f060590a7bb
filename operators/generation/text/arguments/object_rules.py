"""Grammar rules for an object whose keys come in any order, each of them at most once.

A rule of llguidance can carry a number of 64 bits, which here says which keys have been written.
So the grammar grows with the number of keys, and not with the number of their orders. An object
with more keys than that gets several versions of its rules, called layers. Each layer keeps track
of some of the keys, and a text must match all layers.
"""

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from os.path import commonprefix

from operators.generation.text.arguments.notation import Punctuation

TRACKED_KEYS = 63  # llguidance compares a count of bits with no higher number.
# While a required key is missing, a model that wants to end the object must write some key. With
# this limit on unlisted keys in a row, it is soon left with the listed ones.
_EARLY_UNLISTED_KEYS = 8


@dataclass(frozen=True)
class ObjectShape:
    pairs: Mapping[str, str]  # The rule for each listed key with its value.
    required: Collection[str]
    unlisted: str | None  # The rule for any other key with its value, if there may be one.
    invites_unlisted: bool  # The schema names other keys. If not, the required ones come first.
    min_keys: int
    max_keys: int | None
    marks: Punctuation

    @property
    def can_count_keys(self) -> bool:
        """True if one layer sees every key. Otherwise only `min_keys` of 1 is enforced."""
        return not self.unlisted and len(self.pairs) <= TRACKED_KEYS


@dataclass(frozen=True)
class _Layer:
    steps: Mapping[str, tuple[str, str]]  # For each tracked key: the new state, and the condition.
    may_go_on: str  # The condition under which a tracked key is left to write.
    may_end: str = "true"


def object_layers(name: str, shape: ObjectShape) -> list[str]:
    """The rules that define `name`, once for each layer."""
    packed: list[list[str]] = [[]]
    counted = []
    for keys in _prefix_groups(sorted(shape.pairs, key=_spelling)):
        if len(keys) > TRACKED_KEYS:
            counted.append(_counting_layer(keys))
        elif len(packed[-1]) + len(keys) > TRACKED_KEYS:
            packed.append(keys)
        else:
            packed[-1] += keys
    layers = [*(_bit_layer(keys, shape) for keys in packed), *counted]
    return [_rules(name, shape, layer) for layer in layers]


def _spelling(key: str) -> str:
    return json.dumps(key, ensure_ascii=False)


def _prefix_groups(keys: list[str]) -> Iterator[list[str]]:
    """The sorted keys, and if they are too many for one layer, their groups by first difference.

    The model must not begin a key that it cannot finish. So for each prefix, one layer has to
    know whether a key with that prefix is left: by their bits if they are few, or by their count.
    """
    yield keys
    if len(keys) > TRACKED_KEYS:
        spelt = {key: _spelling(key).encode() for key in keys}
        shared = len(commonprefix(list(spelt.values())))  # noqa: RUF071
        for _, group in groupby(keys, lambda key: spelt[key][shared]):
            yield from _prefix_groups(list(group))


def _counting_layer(keys: list[str]) -> _Layer:
    has_room = f"lt(_, {len(keys)})"
    return _Layer(dict.fromkeys(keys, ("incr(_)", has_room)), has_room)


def _bit_layer(keys: list[str], shape: ObjectShape) -> _Layer:
    keys = sorted(keys, key=lambda key: key not in shape.required)
    required, most = sum(key in shape.required for key in keys), len(keys)
    may_end = f"is_ones([0:{required}])" if required else "true"
    if shape.can_count_keys:
        most = min(most, shape.max_keys or most)
        may_end = f"and({may_end}, bit_count_ge(_, {shape.min_keys}))"
    steps = {}
    for bit, key in enumerate(keys):
        condition = f"bit_clear({bit})"
        if bit >= required and most < len(keys):  # Optional keys leave room for required ones.
            has_room = f"bit_count_lt([{required}:{len(keys)}], {most - required})"
            condition = f"and({condition}, {has_room})"
        steps[key] = f"set_bit({bit})", condition
    return _Layer(steps, f"bit_count_lt(_, {most})", may_end)


def _rules(name: str, shape: ObjectShape, layer: _Layer) -> str:
    members, marks = [], shape.marks
    for key, pair in shape.pairs.items():
        state, condition = layer.steps.get(key, ("_", "true"))
        members.append(f"{pair} {name}_rest::{state} %if {condition}")
    openings = [f"{marks.before_first} {name}_member::0"]
    if not shape.required and not shape.min_keys:
        openings.append(marks.closing)
    may_go_on = layer.may_go_on if len(layer.steps) == len(shape.pairs) else "true"
    member = f"{marks.comma} {name}_member::_"
    rest = [f"{marks.closing} %if {layer.may_end}", f"{member} %if {may_go_on}"]
    if shape.unlisted:
        # These keys repeat in a loop, since a recursion as deep as their number would be too slow.
        other = f"({marks.comma} {shape.unlisted})"
        rest.append(f"{other}+ {marks.closing} %if {layer.may_end}")
        rest.append(f"{other}+ {member} %if and({may_go_on}, {layer.may_end})")
        if shape.invites_unlisted and shape.required:
            rest.append(f"{other}{{1,{_EARLY_UNLISTED_KEYS}}} {member} %if {may_go_on}")
        if shape.invites_unlisted or not shape.required:
            openings.append(f"{marks.before_first} {shape.unlisted} {name}_rest::0")
    return (
        f"{name}: {marks.opening} ({' | '.join(openings)})\n"
        f"{name}_member::_: {' | '.join(members)}\n"
        f"{name}_rest::_: {' | '.join(rest)}"
    )
