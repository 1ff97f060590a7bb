"""The custom ONNX Runtime operators: their C++, their build and the layout of their data."""
