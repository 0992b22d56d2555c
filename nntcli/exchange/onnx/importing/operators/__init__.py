"""One converter for each ONNX operator. Each module registers its own in `registry`."""
