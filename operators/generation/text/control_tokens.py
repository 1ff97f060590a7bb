"""The tokens that give a chat its structure, and that no message may therefore spell."""

import re
from collections.abc import Collection

from tokenizers import AddedToken, Tokenizer

_MARKUP = re.compile(r"[^\w\s].*\w.*[^\w\s]")  # Not a word or a space that was added.
_ROLE = re.compile(r"\W+(?:system|developer|user|assistant|tool)\W+", re.IGNORECASE)
# Models write these within a turn. Histories and examples hold them, and templates look for them.
_WITHIN_A_TURN = re.compile(r"</?(?:\w+:)?(?:think|tool_|tools)\w*>|\[/?THINK\]")


def control_tokens(tokenizer: Tokenizer, templates: Collection[str]) -> dict[int, AddedToken]:
    """The special ones, and role markers that are only added tokens, as DeepSeek's are."""

    def is_marker(text: str) -> bool:
        if not _MARKUP.fullmatch(text.strip()) or _WITHIN_A_TURN.fullmatch(text):
            return False
        # A template may also put a marker together from the role's name.
        return any(text in template for template in templates) or bool(_ROLE.fullmatch(text))

    added = tokenizer.get_added_tokens_decoder()
    return {id: token for id, token in added.items() if token.special or is_marker(token.content)}
