"""Runs an ONNX model with dynamic batching."""
