"""Learns which variables, with which values, tell a template how hard its model should think."""

import re
from collections.abc import Callable
from typing import Any

Variables = dict[str, Any]

# For each effort of the APIs, the words that a template may have for it, with the nearest first.
_NEAREST = {
    "none": ("none", "no_think", "minimal", "low"),
    "minimal": ("minimal", "none", "no_think", "low"),
    "low": ("low", "medium", "high"),
    "medium": ("medium", "high", "low"),
    "high": ("high", "xhigh", "max", "medium"),
    "xhigh": ("xhigh", "max", "high"),
    "max": ("max", "xhigh", "high"),
}
_USUAL_LEVELS = ("low", "medium", "high")
_LEVEL_VARIABLES = ("reasoning_effort", "thinking_effort", "reasoning_strength")
# These switch thinking off and on in the templates that ignore the usual switches.
_OTHER_SWITCHES: list[tuple[Variables, Variables]] = [
    ({"thinking_mode": "disabled"}, {"thinking_mode": "enabled"}),
    ({"disable_reasoning": True}, {}),
    ({"thinking_budget": 0}, {}),
]


def thinks_at(effort: str | None) -> bool:
    return effort not in ("none", "minimal")


def learn_efforts(prompt_with: Callable[[Variables], str], source: str) -> dict[str, Variables]:
    """The variables for each effort. `prompt_with` returns nothing if the template refuses."""
    off, on = _switches(prompt_with)

    def accepts(word: str) -> bool:
        return bool(prompt_with(on | dict.fromkeys(_LEVEL_VARIABLES, word)))

    words = {word for nearest in _NEAREST.values() for word in nearest}
    if accepts("sampleword"):
        # Such a template may pass any word on, as gpt-oss's does, to a model that knows only a few.
        about_effort = " ".join(line for line in source.splitlines() if "effort" in line)
        words &= {*_USUAL_LEVELS, *re.findall(r"""['"](\w+)['"]""", about_effort)}
    known, efforts = set(filter(accepts, words)), {}
    for effort, nearest in _NEAREST.items():
        word = next((word for word in nearest if word in known), None)
        level = dict.fromkeys(_LEVEL_VARIABLES, word) if word else {}
        efforts[effort] = (on if thinks_at(effort) else off) | level
    return efforts


def _switches(prompt_with: Callable[[Variables], str]) -> tuple[Variables, Variables]:
    """The variables that switch thinking off, and those that switch it on."""
    off, on = ({"enable_thinking": value, "thinking": value} for value in (False, True))
    if (usual := prompt_with(off)) == prompt_with(on):
        for other_off, other_on in _OTHER_SWITCHES:
            if prompt_with(off | other_off) not in ("", usual):
                return off | other_off, on | other_on
    return off, on
