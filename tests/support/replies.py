"""A template's prompts and the reading of its replies, as a server does both, without a model."""

import json
import time
from typing import NamedTuple

import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from operators.generation.engine.reply import RunningReply
from operators.generation.options import resolve_options
from operators.generation.text.chat_template import Chat, ChatEncoder
from operators.generation.text.detokenizer import Vocabulary
from operators.generation.text.grammar import Grammars
from operators.generation.text.replies.choice import ReplyFormats
from operators.generation.text.replies.parser import ReplyParser
from operators.generation.text.replies.reply_format import Parts
from operators.generation.text.template_fit import ToolChoice
from scheduler.messages import Options

_EOS = 2


def allowed_by(mask):
    return np.flatnonzero(np.unpackbits(mask.allowed, bitorder="little")).tolist()


class Message(NamedTuple):
    reasoning: str = ""
    text: str = ""
    calls: list = []  # Each is a name and its arguments, which stay text if they are cut short.

    @classmethod
    def of(cls, parts):
        calls = []
        for index, name, arguments in parts.calls:
            calls += [[name, ""]] if name else []
            calls[index][1] += arguments
        return cls(parts.reasoning or "", parts.text, [(n, _parsed(text)) for n, text in calls])

    def as_history(self):
        message = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            functions = ({"name": name, "arguments": json.dumps(a)} for name, a in self.calls)
            message["tool_calls"] = [
                {"id": f"call0000{n}", "type": "function", "function": function}
                for n, function in enumerate(functions)
            ]
        return message


class Replies:
    """Its tokenizer has a token for each byte and each of `words`. `markers` are special."""

    def __init__(self, template, folder, markers=(), words=()):
        pieces = ["<unk>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
        tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens([AddedToken(m) for m in (*pieces[:3], *sorted(markers))])
        tokenizer.add_tokens(list(words))
        specials = {"bos_token": "<s>", "eos_token": "</s>"}
        PreTrainedTokenizerFast(tokenizer_object=tokenizer, **specials).save_pretrained(folder)
        self.tokenizer, self._encoder = tokenizer, ChatEncoder(tokenizer, folder, template)
        self._grammars = Grammars(tokenizer, tokenizer.get_vocab_size(), [_EOS])
        self._vocabulary = Vocabulary(tokenizer)
        self._formats = ReplyFormats(tokenizer, self._encoder, self._grammars, [_EOS])

    @property
    def traits(self):
        return self._encoder.traits(with_tools=True)

    def reference(self, messages, tools, **variables):
        """The prompt that transformers gives, or nothing if the template fails."""
        extra = {"functions": json.dumps(tools), "datetime": time.strftime("%b %d %Y")}
        apply = self._encoder.load_template().apply_chat_template
        try:
            return apply(messages, tools=tools, tokenize=False, **extra, **variables)
        except Exception:
            return ""

    def prompt(self, messages, tools, **variables):
        tokens = self._encoder.encode(_chat(messages, tools, "auto", True, variables))
        return self.tokenizer.decode(tokens, skip_special_tokens=False)

    def format_of(self, messages, tools, choice="auto", parallel=True, grammar=None, **variables):
        chat = _chat(messages, tools, choice, parallel, variables)
        return self._formats.of(chat, self._encoder.encode(chat), has_grammar=bool(grammar))

    def read(self, pieces, form):
        """The message in these pieces of text, with no grammar."""
        parser = ReplyParser(form)
        return Message.of(sum(map(parser.feed, pieces), Parts()) + parser.flush())

    def generate(self, text, form, grammar=None):
        """The message of a model that writes this text. It fails if a token is not allowed."""
        reply, parts = self.reply(form, grammar), Parts()
        tokens = self.tokenizer.encode(text).ids
        for count, token in enumerate(tokens):
            if reply.is_whole:
                break
            if ((mask := reply.mask()) and token not in allowed_by(mask)) or not reply.allows(
                token
            ):
                rest = self.tokenizer.decode(tokens[count:], skip_special_tokens=False)
                raise ValueError(f"the grammar forbids {rest}")
            parts += reply.push(token)
            if token == _EOS:
                break
        return Message.of(parts + reply.flush())

    def generate_at_random(self, form, rng, liked):
        """The message of a model that takes any allowed token, but often one that is `liked`."""
        reply, parts = self.reply(form), Parts()
        liked = {token for text in liked for token in self.tokenizer.encode(text).ids}
        while not reply.is_whole:
            allowed = self.allowed(reply)
            preferred = [token for token in allowed if token in liked]
            token = rng.choice(preferred if preferred and rng.random() < 0.7 else allowed)
            if reply.allows(token):
                parts += reply.push(token)
        return Message.of(parts)

    def allowed(self, reply):
        mask = reply.mask()
        return allowed_by(mask) if mask else list(range(self.tokenizer.get_vocab_size()))

    def reply(self, form, grammar=None, **options):
        given = Options(max_new_tokens=1, grammar=grammar, reply_format=form)
        sampling = resolve_options().model_copy(update=options)
        return RunningReply(given, sampling, self._vocabulary, self._grammars)


def _chat(messages, tools, choice, parallel, variables):
    names = [tool["function"]["name"] for tool in tools or ()]
    effort = variables.pop("effort", None)
    chosen = ToolChoice(names, choice == "required", parallel) if tools else None
    return Chat(messages, tools, variables, chosen, effort)


def _parsed(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments
