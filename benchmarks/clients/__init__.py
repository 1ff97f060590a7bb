"""Checks with evaluation tools that are not among the project's dependencies."""
