"""Builds and runs encoders: transformers that read whole sequences, of text or of patches."""
