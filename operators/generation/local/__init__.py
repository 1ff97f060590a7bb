"""Generation in the caller's process, without Ray."""
