"""Finds, exports and cuts a task's ONNX graph, and detects a model's task."""
