"""One file for each family of layers. Importing the package registers them all."""

from nntcli.layers import (
    activation,
    convolution,
    dense,
    dropout,
    input,
    loss,
    normalization,
    pooling,
    routing,
)
from nntcli.layers.layer import LAYER_TYPES

__all__ = [
    "LAYER_TYPES",
    "activation",
    "convolution",
    "dense",
    "dropout",
    "input",
    "loss",
    "normalization",
    "pooling",
    "routing",
]
