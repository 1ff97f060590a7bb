"""Operators, and the routers that join them into pipelines."""
