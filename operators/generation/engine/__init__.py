"""Runs the scheduler's plans on a model: steps, KV cache and sampling."""
