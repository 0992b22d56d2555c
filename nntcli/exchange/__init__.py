"""Models and predictions in the formats of other tools: ONNX, INI, YAML, CSV, JSON and .npy."""
