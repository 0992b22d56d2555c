"""Finds the inputs that hold only indices, so that they stay int32 from the file to the lookup.

Such an input may first go through layers that only move values. If any of its values reaches
another kind of layer, or is joined with real numbers, all of it stays float32.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from nntcli.graph.node import LayerNode
from nntcli.layers.dense import Embedding
from nntcli.layers.layer import Layer
from nntcli.layers.preprocessing import InputLayer
from nntcli.layers.routing import Concat, Identity, MultiOut, Split
from nntcli.layers.shapes import Flatten, GatherLayer, Reshape, Slice
from nntcli.ops.dtypes import FLOAT32, INT32, DType

# By exact type, since a subclass may do arithmetic.
INDEX_INPUTS: dict[type[Layer], int] = {Embedding: 0, GatherLayer: 1}
MOVING_LAYERS = (Concat, Flatten, Identity, MultiOut, Reshape, Slice, Split)


def with_integer_indices(nodes: dict[str, LayerNode]) -> dict[str, LayerNode]:
    """Gives the type int32 to the layers that do nothing but pass indices on to lookups."""
    if not any(type(node.layer) in INDEX_INPUTS for node in nodes.values()):
        return nodes
    readers: dict[str, list[tuple[LayerNode, int]]] = defaultdict(list)
    for node in nodes.values():
        for number, source in enumerate(node.inputs):
            readers[source.layer].append((node, number))
    integers = {name for name, node in nodes.items() if _only_moves_values(node.layer)}

    def must_be_float(name: str) -> bool:
        if not readers[name]:  # it is an output of the model
            return True
        if any(source.layer not in integers for source in nodes[name].inputs):
            return True
        return not all(
            reader.name in integers or _is_index(reader, number) for reader, number in readers[name]
        )

    # A layer that has to be float may force its neighbours to be, in both directions.
    pending = list(integers)
    while pending:
        name = pending.pop()
        if name in integers and must_be_float(name):
            integers.remove(name)
            pending += [source.layer for source in nodes[name].inputs]
            pending += [reader.name for reader, _ in readers[name]]
    return nodes | {name: replace(nodes[name], dtype=INT32) for name in integers}


def index_sources(ordered: Sequence[LayerNode]) -> set[str]:
    """The names of all layers that the index of some lookup is computed from."""
    names: set[str] = set()
    for node in reversed(ordered):
        for number, source in enumerate(node.inputs):
            if node.name in names or _is_index(node, number):
                names.add(source.layer)
    return names


def input_dtype(node: LayerNode, number: int) -> DType:
    """The type of one of the placeholders of a layer that reads the data itself."""
    return INT32 if node.dtype is INT32 or _is_index(node, number) else FLOAT32


def _is_index(node: LayerNode, number: int) -> bool:
    return INDEX_INPUTS.get(type(node.layer)) == number


def _only_moves_values(layer: Layer) -> bool:
    if type(layer) is InputLayer:
        return not (layer.normalization or layer.standardization)
    return type(layer) in MOVING_LAYERS
