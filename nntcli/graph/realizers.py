"""NNTrainer's rewrites of the layer list. Names and positions match, for they fix file layouts."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import count

from nntcli.config.values import Connection
from nntcli.errors import nearest
from nntcli.graph.node import LayerNode
from nntcli.layers.activation import ActivationLayer
from nntcli.layers.layer import Layer
from nntcli.layers.loss import CrossSigmoid, CrossSoftmax, Loss, MeanSquaredError
from nntcli.layers.routing import Flatten, MultiOut

Nodes = list[LayerNode]


def realize(nodes: Nodes, model_inputs: Collection[str]) -> Nodes:
    """Afterwards each output has one user at most, behind: layer, activation, flatten, multiout."""
    nodes = connect_previous(nodes, model_inputs)
    check_connections(nodes)
    return realize_activation(realize_flatten(realize_multiout(nodes)))


def connect_previous(nodes: Nodes, model_inputs: Collection[str]) -> Nodes:
    connected: Nodes = []
    for node in nodes:
        if not (node.inputs or node.keys.input_shape):
            if not connected or node.name in model_inputs:
                hint = "Add it as channels:height:width, for example 1:28:28."
                raise node.section.error(
                    "", "is an input of the model, so it needs 'input_shape'", hint
                )
            node = replace(node, inputs=(Connection(connected[-1].name),))
        connected.append(node)
    return connected


def check_connections(nodes: Nodes) -> None:
    names = {node.name for node in nodes}
    for node in nodes:
        for source, _ in node.inputs:
            if source not in names:
                hint = nearest(source, names - {node.name})
                raise node.section.error("input_layers", f"there is no layer '{source}'", hint)


def realize_multiout(nodes: Nodes) -> Nodes:
    uses = Counter(connection for node in nodes for connection in node.inputs)
    by_name = {node.name: node for node in nodes}
    fans: dict[Connection, LayerNode] = {}
    followers: dict[str, Nodes] = {}
    for shared in (connection for connection, users in uses.items() if users > 1):
        name = _unused(f"{shared.layer}/generated_out_{shared.output}", by_name)
        fans[shared] = LayerNode(name, MultiOut(), by_name[shared.layer].section, (shared,))
        followers.setdefault(shared.layer, []).append(fans[shared])
    outlets = {shared: count() for shared in fans}

    def through_fan(source: Connection) -> Connection:
        return Connection(fans[source].name, next(outlets[source])) if source in fans else source

    return [
        new
        for node in nodes
        for new in (_rewired(node, through_fan), *followers.get(node.name, ()))
    ]


def realize_flatten(nodes: Nodes) -> Nodes:
    return _insert_after(nodes, {node.name: Flatten() for node in nodes if node.keys.flatten})


def realize_activation(nodes: Nodes) -> Nodes:
    functions = {
        node.name: node.keys.activation for node in nodes if node.keys.activation != "none"
    }
    return _insert_after(
        nodes, {name: ActivationLayer(activation=f) for name, f in functions.items()}
    )


def attach_loss(nodes: Nodes, loss: str) -> Nodes:
    """Cross entropy takes the place of the last activation, and works on the logits."""
    used = {source for node in nodes for source, _ in node.inputs}
    names, numbers = {node.name for node in nodes}, count()
    kept: Nodes = []
    appended: Nodes = []
    for node in nodes:
        if node.name in used or isinstance(node.layer, Loss):
            kept.append(node)
            continue
        layer = MeanSquaredError() if loss == "mse" else _cross_entropy(node)
        name = _unused(f"{layer.type}{next(numbers)}", names)
        if loss == "mse":
            kept.append(node)
            appended.append(LayerNode(name, layer, node.section, (Connection(node.name),)))
        else:
            kept.append(replace(node, name=name, layer=layer))
    return kept + appended


def _cross_entropy(last: LayerNode) -> Loss:
    function = last.layer.activation if isinstance(last.layer, ActivationLayer) else None
    if function not in ("softmax", "sigmoid"):
        cause = (
            "is an output of the model, and `loss = cross` needs it to end in softmax or sigmoid"
        )
        raise last.section.error("activation", cause, "End it with `activation = softmax`.")
    return CrossSoftmax() if function == "softmax" else CrossSigmoid()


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
    while name in taken:
        name += "_"
    return name
