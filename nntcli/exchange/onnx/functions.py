"""How activations and recurrent gates correspond to ONNX's. Export and import both use this."""

from typing import Any

OPERATORS: dict[str, tuple[str, dict[str, Any]]] = {
    "relu": ("Relu", {}),
    "leaky_relu": ("LeakyRelu", {"alpha": 0.01}),
    "sigmoid": ("Sigmoid", {}),
    "tanh": ("Tanh", {}),
    "gelu": ("Gelu", {"approximate": "none"}),
    "tanh_gelu": ("Gelu", {"approximate": "tanh"}),
    "softplus": ("Softplus", {}),
    "elu": ("Elu", {"alpha": 1.0}),
    "selu": ("Selu", {"alpha": 1.67326324, "gamma": 1.05070098}),
    "mish": ("Mish", {}),
    "hard_sigmoid": ("HardSigmoid", {"alpha": 1 / 6, "beta": 0.5}),
    "hard_swish": ("HardSwish", {}),
}

NATIVE_FUNCTIONS = ("sigmoid", "tanh", "relu")
"""The activations of ONNX's recurrent operators. A layer with another is exported as a Scan."""

GATE_ORDERS = {"rnn": [0], "gru": [0, 1, 2], "lstm": [0, 3, 1, 2]}
"""For each gate in ONNX's order, its index in the layer's order."""
