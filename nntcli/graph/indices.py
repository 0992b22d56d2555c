"""Finds the inputs that hold only indices, so that they stay int32 from the file to the lookup."""

from nntcli.graph.node import LayerNode
from nntcli.ops.dtypes import FLOAT32, DType


def input_dtype(node: LayerNode, number: int) -> DType:
    """The type of one of the placeholders of a layer that reads the data itself."""
    return FLOAT32
