"""The JSON Schema of a function, as a grammar of its arguments in a format of call."""
