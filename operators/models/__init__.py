"""Finds, builds and runs language models."""
