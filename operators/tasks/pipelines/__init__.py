"""The built-in tasks other than text generation, one module each."""
