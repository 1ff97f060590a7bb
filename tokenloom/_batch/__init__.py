"""Batch jobs: many rows through one model, in the caller's process."""
