"""Gives an imported network a new head, in place of its last dense layer or after its end."""

from itertools import count

from nntcli.config.source import is_within
from nntcli.config.spec import ModelSpec
from nntcli.config.values import Connection, Shape
from nntcli.exchange.description import Values, describe
from nntcli.graph.adapters import AFTER_A_HEAD
from nntcli.graph.checks import create_nodes
from nntcli.graph.network import NetworkGraph
from nntcli.graph.node import LayerNode
from nntcli.graph.realizers import connect_previous, ends_of
from nntcli.layers.activation import ActivationLayer
from nntcli.layers.dense import FullyConnected

CLASSIFYING = ("none", "softmax", "log_softmax", "sigmoid")
"""A dense layer that ends in another activation makes features, and is kept."""


def with_new_head(spec: ModelSpec, graph: NetworkGraph, outputs: int) -> dict[str, Values]:
    """The layers, of which the last is new. Those that it does not need are left out."""
    written = connect_previous(create_nodes(spec.layers, spec.model_section), ())
    nodes = {node.name: node for node in written}
    ends = [Connection(node.name) for node in ends_of(written)]
    end = next((end for end in ends if _is_vector(graph.shape_of(end))), ends[0])
    features = _input_of_head(end, nodes) or end
    needed = {features.layer}
    for node in reversed(graph.nodes.values()):
        if node.name in needed and node.name in nodes:
            needed.update(source.layer for source in nodes[node.name].inputs)
    layers = {name: keys for name, keys in describe(spec).layers.items() if name in needed}
    added = _pooling(graph.shape_of(features))
    added["head"] = {"type": "fully_connected", "unit": outputs}
    next(iter(added.values()))["input_layers"] = features
    return layers | {_unused(name, layers): keys for name, keys in added.items()}


def _is_vector(shape: Shape) -> bool:
    return shape.size == shape.width


def _input_of_head(end: Connection, nodes: dict[str, LayerNode]) -> Connection | None:
    """None unless the network ends in a dense layer that scores classes or predicts numbers."""
    node = nodes[end.layer]
    while _activation_of(node) in CLASSIFYING and node.inputs:
        if isinstance(node.layer, FullyConnected):
            return node.inputs[0]
        if not isinstance(node.layer, AFTER_A_HEAD):
            break
        node = nodes[node.inputs[0].layer]
    return None


def _activation_of(node: LayerNode) -> str:
    return (node.layer if isinstance(node.layer, ActivationLayer) else node.keys).activation


def _pooling(shape: Shape) -> dict[str, Values]:
    """The layers that make one vector of those features."""
    if _is_vector(shape):
        return {}
    if shape.channels == 1:
        return {"pool": {"type": "sequence_pooling", "pooling": "mean"}}
    return {"pool": {"type": "pooling2d", "pooling": "global_average", "flatten": True}}


def _unused(name: str, layers: dict[str, Values]) -> str:
    """No layer may be within it either, since `fresh` would then name that too."""
    names = (f"{'new_' * number}{name}" for number in count())
    return next(new for new in names if not any(is_within(layer, new) for layer in layers))
