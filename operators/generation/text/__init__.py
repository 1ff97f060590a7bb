"""Text to tokens and back: tokenizer, chat templates, detokenizer and grammars."""
