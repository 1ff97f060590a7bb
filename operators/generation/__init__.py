"""Text generation: from a request to tokens, and from tokens to a reply."""
