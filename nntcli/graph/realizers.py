"""Realizers insert the layers that a model implies: activations, flattening, fan-outs and losses.

The new layers have the same names and positions as in NNTrainer, because the layout of weight and
data files depends on those.
"""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import count

from nntcli.config.spec import ModelKeys
from nntcli.config.values import Connection
from nntcli.graph.diagnosis import missing_shape_error, not_probabilities_error
from nntcli.graph.node import CommonKeys, LayerNode
from nntcli.layers.activation import ActivationLayer
from nntcli.layers.layer import Layer
from nntcli.layers.loss import (
    CrossSigmoid,
    CrossSoftmax,
    Divergence,
    Labelled,
    MeanSquaredError,
    SoftmaxDivergence,
)
from nntcli.layers.routing import MultiOut
from nntcli.layers.shapes import Flatten

Nodes = list[LayerNode]


def realize(nodes: Nodes) -> Nodes:
    """After a layer come its activation, flatten and multiout. No output then has two users."""
    return realize_activation(realize_flatten(realize_multiout(nodes)))


def connect_previous(nodes: Nodes, model_inputs: Collection[str]) -> Nodes:
    """Makes each layer without an input read the layer before it."""
    connected: Nodes = []
    for node in nodes:
        if node.reads_previous:
            if not connected or node.name in model_inputs:
                raise missing_shape_error(node.section)
            node = replace(node, inputs=(Connection(connected[-1].name),))
        connected.append(node)
    return connected


def realize_multiout(nodes: Nodes) -> Nodes:
    """An output with several users goes through a multiout, which has an output for each user."""
    uses = Counter(connection for node in nodes for connection in node.inputs)
    by_name = {node.name: node for node in nodes}
    multiouts: dict[Connection, LayerNode] = {}
    followers: dict[str, Nodes] = {}
    for source, users in uses.items():
        if users > 1:
            name = _unused(f"{source.layer}/generated_out_{source.output}", by_name)
            multiout = LayerNode(name, MultiOut(), by_name[source.layer].section, (source,))
            multiouts[source] = multiout
            followers.setdefault(source.layer, []).append(multiout)
    output_numbers = {source: count() for source in multiouts}

    def through_multiout(source: Connection) -> Connection:
        if source not in multiouts:
            return source
        return Connection(multiouts[source].name, next(output_numbers[source]))

    result: Nodes = []
    for node in nodes:
        result.append(_rewired(node, through_multiout))
        result += followers.get(node.name, ())
    return result


def realize_flatten(nodes: Nodes) -> Nodes:
    return _insert_after(nodes, {node.name: Flatten() for node in nodes if node.keys.flatten})


def realize_activation(nodes: Nodes) -> Nodes:
    functions = {
        node.name: node.keys.activation for node in nodes if node.keys.activation != "none"
    }
    return _insert_after(
        nodes, {name: ActivationLayer(activation=f) for name, f in functions.items()}
    )


def ends_of(nodes: Nodes) -> Nodes:
    """The nodes whose outputs no other node reads."""
    used = {source for node in nodes for source, _ in node.inputs}
    return [node for node in nodes if node.name not in used]


def attach_loss(nodes: Nodes, model: ModelKeys) -> Nodes:
    """Adds the model's loss after each end that is not a loss already.

    Cross entropy replaces the last softmax or sigmoid, so that it works on the logits.
    """
    by_name, numbers = {node.name: node for node in nodes}, count()
    result = dict(by_name)
    for end in ends_of(nodes):
        if isinstance(end.layer, Labelled):
            continue
        if (layer := _loss_for(end, model)) is None:
            raise not_probabilities_error(end, nodes)
        name = _unused(f"{layer.type}{next(numbers)}", by_name)
        if isinstance(layer, CrossSoftmax | CrossSigmoid):
            place, inputs, keys = end.name, end.inputs, end.keys
        else:
            place, inputs, keys = name, (Connection(end.name),), CommonKeys()
        keys = replace(
            keys, distribute=any(by_name[source].keys.distribute for source, _ in inputs)
        )
        result[place] = LayerNode(name, layer, end.section, inputs, keys)
    return list(result.values())


def _loss_for(last: LayerNode, model: ModelKeys) -> Labelled | None:
    """None if the loss is `cross`, but the node gives no probabilities."""
    function = last.layer.activation if isinstance(last.layer, ActivationLayer) else None
    smoothing, reduction = model.label_smoothing, model.loss_reduction
    if model.loss == "mse":
        return MeanSquaredError()
    if model.loss == "kld":
        if function == "softmax":
            return SoftmaxDivergence(label_smoothing=smoothing, loss_reduction=reduction)
        return Divergence()
    if function == "softmax":
        return CrossSoftmax(label_smoothing=smoothing, loss_reduction=reduction)
    return CrossSigmoid(label_smoothing=smoothing) if function == "sigmoid" else None


def _insert_after(nodes: Nodes, layers: dict[str, Layer]) -> Nodes:
    taken = {node.name for node in nodes}
    names = {
        name: _unused(f"{name}/{layer.type}_realized", taken) for name, layer in layers.items()
    }
    result = []
    for node in nodes:
        result.append(_rewired(node, lambda c: c._replace(layer=names.get(c.layer, c.layer))))
        if name := names.get(node.name):
            result.append(
                LayerNode(name, layers[node.name], node.section, (Connection(node.name),))
            )
    return result


def _rewired(node: LayerNode, change: Callable[[Connection], Connection]) -> LayerNode:
    return replace(node, inputs=tuple(map(change, node.inputs)))


def _unused(name: str, taken: Collection[str]) -> str:
    """The name, with underscores added until it is not taken."""
    while name in taken:
        name += "_"
    return name
