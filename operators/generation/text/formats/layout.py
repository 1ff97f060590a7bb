"""A model's format as plain data. The parser, the grammars and the writer all follow from it.

Each delimiter is the text that the template writes. `patterns` says how a model may vary it.
"""

from dataclasses import dataclass, replace
from typing import Self

Spellings = tuple[str, ...]  # The ways to write one delimiter. The first is the template's own.

# In a delimiter, these stand for the call's id, its number and its function's name.
ID, INDEX, NAME_AGAIN = "$ID", "$INDEX", "$NAME"
KEY_AGAIN = "$KEY"  # After a value, this stands for its key, as in `<city>Oslo</city>`.


@dataclass(frozen=True)
class Section:
    """The delimiters around the thinking, or around the answer's text."""

    opening: Spellings = ()
    closing: Spellings = ()
    holds_calls: bool = False  # The model makes its calls without closing its thinking.
    may_only_close: bool = False  # The model skips its thinking by writing the closing alone.


@dataclass(frozen=True)
class Members:
    """Arguments that are written one by one, as in XML or Python, and not as a JSON object.

    An argument is `first_key` or `next_key`, its key, `before_value`, a literal, and `after_value`.
    A literal may be in JSON or in Python. If the format has `before_text`, a string argument is
    no literal, but bare text between that and `after_text`.
    """

    first_key: str
    next_key: str
    before_value: Spellings
    after_value: str = ""
    before_text: str = ""
    after_text: str = ""
    wrapper: tuple[str, str] | None = None  # Bare text may be between these, as in XML's CDATA.
    quote: str = ""  # If set, a literal has bare keys, and unescaped strings between two of these.
    # If this is set, objects and arrays are members too, and each item of an array has this key.
    item_key: str = ""

    def around(self, key: str | None) -> Self:
        """The delimiters of the argument with this key. Without a key, any may close the value."""
        after_value, after_text = (
            each.replace(KEY_AGAIN, key or KEY_AGAIN)
            for each in (self.after_value, self.after_text)
        )
        return replace(self, after_value=after_value, after_text=after_text)

    @property
    def hides_types(self) -> bool:
        """True if only the schema can tell the string "1" from the number."""
        return self.before_text in self.before_value


@dataclass(frozen=True)
class CallFormat:
    """A call is `opening`, a name, `middle`, the arguments, and `closing`.

    A later call may have `next_opening` in place of `opening`, and `ending` follows the last.
    """

    opening: Spellings
    middle: Spellings
    closing: Spellings = ("",)
    next_opening: Spellings = ()
    ending: str = ""
    members: Members | None = None  # Without them, the arguments are a JSON object.


@dataclass(frozen=True)
class Layout:
    """All that is known of a model's replies."""

    thinking: Section | None = None
    answer: Section = Section()
    calls: CallFormat | None = None
    free_openings: Spellings = ()  # These open text too, but not an answer under a constraint.
    stops: Spellings = ()  # Tokens that end a reply, even if the checkpoint does not declare them.
