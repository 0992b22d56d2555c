"""To and from ONNX. Only `export` and `import` load this, and with it the `onnx` package."""
