"""Anthropic's Messages API as an adapter: its bodies to requests, and events to its replies."""
