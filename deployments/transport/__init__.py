"""Connections between the replicas and their router."""
