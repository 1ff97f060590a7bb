"""Delimiters as regular expressions, which llguidance and Python read in the same way."""

from functools import lru_cache

import regex

from operators.generation.text.formats.layout import ID, INDEX, KEY_AGAIN, NAME_AGAIN, Spellings

NAME = r"[A-Za-z0-9_.:/-]{1,128}"
MARKER = regex.compile(r"<[^<>\s]+>|\[/?[A-Z][A-Z_ ]+\]")  # Such as `<think>` and `[ARGS]`.
BLANK = r"[ \t\r\n]"
_MAX_BLANKS = 8  # White space is bounded, so that a model cannot pad, and little is held back.
SPACE = f"{BLANK}{{0,{_MAX_BLANKS}}}"

_PLACEHOLDERS = {ID: "[A-Za-z0-9_.:-]{1,64}", INDEX: "[0-9]{1,6}", KEY_AGAIN: "[^<>]+"}
_PLACEHOLDERS[NAME_AGAIN] = NAME.replace("/", r"\/")
# A model may write any white space where the template has some, unless that separates two words.
# It may also add some around JSON's punctuation and between two markers.
_GAP = r'(?<!\w)\s+|\s+(?!\w)|(?<=[{,]|":)|(?<=[>\]}\[])(?=[<\[\]{}])|(?<=")(?=\})'
_PIECE = regex.compile(f"({'|'.join(map(regex.escape, _PLACEHOLDERS))}|{_GAP})")
_BARE = regex.compile(r"\s*\[?\s*(?:\{|$)")


def escaped(text: str) -> str:
    """A pattern for exactly this text, which can also stand between Lark's slashes."""
    text = regex.sub(r"[\\.+*?()|\[\]{}^$#&~/-]", r"\\\g<0>", text)
    return regex.sub(r"[\x00-\x1f]", lambda found: rf"\x{ord(found[0]):02x}", text)


def unspaced(delimiter: str) -> str:
    """A pattern for the delimiter after bare text, whose white space a model may not vary."""
    return _PLACEHOLDERS[KEY_AGAIN].join(map(escaped, delimiter.split(KEY_AGAIN)))


@lru_cache(maxsize=4096)
def pattern(*spellings: str) -> str:
    """Matches any of the spellings, with the white space that a model may give it."""
    return f"(?:{'|'.join(map(_pattern_of, spellings))})" if spellings else "(?!)"


def spaced(*spellings: str) -> str:
    """The same, after optional white space."""
    return pattern(*(f" {spelling}" for spelling in spellings))


def after_word(*spellings: str) -> str:
    """The same, for a delimiter after a name or a key. White space may come only before a tag."""
    return pattern(*(f" {each}" if each.startswith("<") else each for each in spellings))


@lru_cache(maxsize=4096)
def compiled(expression: str) -> regex.Pattern[str]:
    return regex.compile(expression, regex.DOTALL)


def is_bare(opening: str) -> bool:
    """True for a call's opening that an ordinary answer could have too, such as that of JSON."""
    return bool(_BARE.match(opening))


def stripped(spellings: Spellings) -> Spellings:
    return tuple(spelling.strip() for spelling in spellings)


def _pattern_of(spelling: str) -> str:
    pieces: list[str] = []
    for n, piece in enumerate(_PIECE.split(spelling)):
        if n % 2 == 0:
            pieces += [escaped(piece)] if piece else []
        elif piece in _PLACEHOLDERS:
            pieces.append(_PLACEHOLDERS[piece])
        elif piece or not (pieces and pieces[-1].startswith(BLANK)):
            pieces.append(f"{BLANK}{{0,{max(_MAX_BLANKS, len(piece) + 4)}}}")
    return "".join(pieces)
