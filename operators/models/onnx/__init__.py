"""Runs a decoder that the user exported to ONNX."""
