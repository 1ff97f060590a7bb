"""Prompts to token ids."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from tokenizers import Tokenizer

from operators.generation.images.reader import ImageLimits, ImageReader
from operators.generation.text.chat_template import Chat, ChatEncoder, Conversation
from operators.generation.text.constraints import Constraint
from operators.generation.text.detokenizer import Vocabulary
from operators.generation.text.grammar import Grammars
from operators.generation.text.infill import PREFIX, Infill, InfillTokens, infill_tokens
from operators.generation.text.replies.choice import ReplyFormats
from operators.generation.text.replies.reply_format import ReplyFormat
from operators.generation.text.template_images import with_image_marks
from operators.models.info import PreparedModel
from operators.models.source import read_json
from operators.models.tokenizer import saved_templates
from scheduler.messages import PromptImage


@dataclass(frozen=True)
class MoreText:
    """Text that follows earlier tokens, and so gets no BOS and no leading space."""

    text: str


@dataclass(frozen=True)
class BareText:
    """Text that gets no BOS."""

    text: str


Encodable = str | BareText | MoreText | Infill | Conversation


class Encoded(NamedTuple):
    prompts: list[list[int]]
    reply_format: ReplyFormat | None = None  # For a `Chat`.
    end_ids: tuple[int, ...] = ()  # Those that end an `Infill` or a `Chat`, besides the model's.
    images: Sequence[tuple[PromptImage, ...]] = ()  # For each prompt that was encoded.


def open_tokenizer(model: PreparedModel) -> Tokenizer:
    tokenizer = Tokenizer.from_file(str(model.tokenizer_folder / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def vocabulary_digest(model: PreparedModel) -> str:
    vocabulary = sorted(open_tokenizer(model).get_vocab().items())
    return hashlib.sha256(json.dumps(vocabulary).encode()).hexdigest()[:16]


def describe_tokenizer(model: PreparedModel) -> dict[str, str | None]:
    """Its special tokens and its chat template, read without loading it."""
    folder = model.tokenizer_folder
    config = read_json(folder / "tokenizer_config.json")
    own = saved_templates(folder)
    # A model with several templates is given the one for tools whenever there are tools.
    template = model.chat_template or own.get("tool_use") or own.get("default")
    specials = {name: config.get(name) for name in ("bos_token", "eos_token", "pad_token")}
    return specials | {"chat_template": template}


class PromptTokenizer:
    def __init__(self, model: PreparedModel, image_limits: ImageLimits | None = None) -> None:
        self._tokenizer, folder = open_tokenizer(model), model.tokenizer_folder
        self._images = ImageReader(model, image_limits or ImageLimits())
        image_id = model.vision.processor.placeholder_id if model.vision else None
        self.chat = ChatEncoder(self._tokenizer, folder, model.chat_template, image_id)
        self.grammars = Grammars(self._tokenizer, model.graph.vocab_size, model.end_ids)
        self._adapters_chats: dict[str | None, ChatEncoder] = {
            name: ChatEncoder(self._tokenizer, folder, template, image_id)
            for name, template in model.adapter_templates.items()
        }
        self._reply_formats = {
            chat: ReplyFormats(self._tokenizer, chat, self.grammars, model.end_ids)
            for chat in (self.chat, *self._adapters_chats.values())
        }
        self.vocabulary = Vocabulary(self._tokenizer)
        self._vocab_size = model.graph.vocab_size

    def encode(self, prompts: Sequence[Encodable]) -> list[list[int]]:
        return [self._encode_with_images(prompt)[0] for prompt in prompts]

    def encode_request(self, prompts: Sequence[Encodable], grammar: Constraint | None) -> Encoded:
        """Also refuses a grammar that cannot be enforced with this vocabulary."""
        if grammar:
            self.grammars.check(*grammar)
        each = [self._encode_with_images(prompt) for prompt in prompts]
        encoded = Encoded([tokens for tokens, _ in each], images=[images for _, images in each])
        if prompts and isinstance(prompts[0], Infill):
            return encoded._replace(end_ids=tuple(self._infill_tokens.ends))
        if not (prompts and isinstance(chat := prompts[0], Chat)):
            return encoded
        formats = self._reply_formats[self._encoder_of(chat)]
        chat = replace(chat, messages=with_image_marks(chat.messages))
        reply_format = formats.of(chat, encoded.prompts[0], has_grammar=bool(grammar))
        return encoded._replace(reply_format=reply_format, end_ids=formats.end_ids(chat))

    def decode(self, tokens: Sequence[int]) -> str:
        # The batch call is the one that lets other threads run meanwhile.
        return str(self._tokenizer.decode_batch([list(tokens)], skip_special_tokens=False)[0])

    def _encode_with_images(self, prompt: Encodable) -> tuple[list[int], tuple[PromptImage, ...]]:
        if not isinstance(prompt, Conversation):
            return self._encode(prompt), ()
        messages, files = self._images.read(prompt.messages, prompt.adapter)
        encoder, marked = self._encoder_of(prompt), with_image_marks(messages)
        if not files:
            return encoder.encode(replace(prompt, messages=marked)), ()
        tokens, order = encoder.encode_with_images(replace(prompt, messages=marked), len(files))
        return self._images.place(tokens, [files[number] for number in order])

    def _encode(self, prompt: str | BareText | MoreText | Infill) -> list[int]:
        match prompt:
            case Infill():
                return self._encode_infill(prompt)
            case BareText(text):
                return self._ids(text)
            case MoreText(text):
                if self._adds_a_space:  # Let a newline take that space, and then drop both.
                    lead, both = self._ids("\n"), self._ids(f"\n{text}")
                    if both[: len(lead)] == lead:
                        return both[len(lead) :]
                return self._ids(text)
        return self._ids(prompt, add_special_tokens=True)

    def _encoder_of(self, conversation: Conversation) -> ChatEncoder:
        return self._adapters_chats.get(conversation.adapter, self.chat)

    def _encode_infill(self, infill: Infill) -> list[int]:
        bos = self._ids("", add_special_tokens=infill.add_special_tokens)
        before, after = self._turn_around_infill or (bos, [])
        tokens = list(before)
        for piece in self._infill_tokens.layout:
            if isinstance(piece, int):
                tokens.append(piece)
            else:
                text = BareText(infill.prefix) if piece == PREFIX else MoreText(infill.suffix)
                tokens += self._encode_without_controls(text)
        return tokens + after

    @cached_property
    def _turn_around_infill(self) -> tuple[list[int], list[int]] | None:
        """What the chat template writes before and after a user's text, if the model needs that."""
        if not (self._infill_tokens.in_a_turn and self.chat.load_template().chat_template):
            return None
        chats = [Conversation([{"role": "user", "content": digit}]) for digit in "12"]
        one, other = self.encode(chats)
        at = [a == b for a, b in zip(one, other, strict=False)].index(False)
        return one[:at], one[at + 1 :]

    def _encode_without_controls(self, source: BareText | MoreText) -> list[int]:
        """A source file may spell a control token. Split in two, that spelling is plain text."""
        tokens, controls = self._encode(source), self.vocabulary.controls | self._infill_tokens.ends
        plain = {
            id: self._encode(MoreText(spelling[:-1])) + self._encode(MoreText(spelling[-1]))
            for id in controls.keys() & tokens
            if (spelling := controls[id].replace("▁<", " <")) in source.text
        }
        return [part for token in tokens for part in plain.get(token, [token])]

    @cached_property
    def _infill_tokens(self) -> InfillTokens:
        return infill_tokens(self._tokenizer, self._vocab_size)

    @cached_property
    def _adds_a_space(self) -> bool:
        return b"".join(map(self.vocabulary.bytes_of, self._ids("a"))).startswith(b" ")

    def _ids(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        # The batch call is the one that lets other threads run meanwhile.
        [encoding] = self._tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        return list(encoding.ids)
