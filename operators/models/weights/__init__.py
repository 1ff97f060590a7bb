"""Reads a checkpoint's weights, in each form in which they are published."""
