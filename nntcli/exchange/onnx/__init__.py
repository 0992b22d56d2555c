"""ONNX export and import. Only those two commands load this package, and with it `onnx`."""
