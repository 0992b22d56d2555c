"""Converts an ONNX graph to layers and their weights. `model.from_onnx` is the entry point."""
