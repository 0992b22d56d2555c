"""Converts a model to an ONNX graph. `model.to_onnx` is the entry point."""
