"""Builds an ONNX graph from a checkpoint, with numpy alone."""
