"""The OpenAI API, translated to and from the endpoints' own requests."""
