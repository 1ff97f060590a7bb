"""Thin Ray Serve shells around the scheduler and the operators, and the HTTP routes."""
