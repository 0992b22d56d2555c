"""Tells whether a model computes the same function as another, given the same weights.

A format such as GGUF names an architecture and holds no layers, so it fits only such a model.
"""

from collections.abc import Hashable

from nntcli.graph.network import NetworkGraph
from nntcli.graph.node import LayerNode
from nntcli.layers.activation import ActivationLayer
from nntcli.layers.loss import Labelled

PASSING_TYPES = ("identity", "multiout", "dropout", "preprocess_flip", "preprocess_translate")
"""In inference, these layers pass their input on."""
TRAINING_KEYS = ("initializer", "decay", "regularizer", "lora_", "dropout", "fixed_shape")
"""A key that has one of these in its name does not change a prediction from given weights."""


def first_difference(graph: NetworkGraph, expected: NetworkGraph) -> str | None:
    """Says what differs, if anything does. Adapters and a last softmax or sigmoid do not count."""
    known: dict[Hashable, int] = {}
    wanted = _number_results(expected, known)
    found = _number_results(graph, known)
    results = set(wanted.values())
    for name, node in graph.nodes.items():
        if found[name] not in results:
            return _difference(node, expected.nodes.get(name))
    if [found[end.layer] for end in graph.outputs] != [wanted[e.layer] for e in expected.outputs]:
        return f"its output is [{graph.nodes[graph.outputs[0].layer].section.name}]"
    return None


def _number_results(graph: NetworkGraph, known: dict[Hashable, int]) -> dict[str, int]:
    """Gives each layer a number, which is the same for layers that compute the same values."""
    numbers: dict[str, int] = {}
    ends = {end.layer for end in graph.outputs}
    for name, node in graph.nodes.items():
        inputs = tuple(numbers[source.layer] for source in node.inputs)
        if len(inputs) == 1 and _is_passing(node, name in ends):
            numbers[name] = inputs[0]
        else:
            computation = inputs, node.output_shapes, tuple(_settings(node).items()), _weights(node)
            numbers[name] = known.setdefault(computation, len(known))
    return numbers


def _is_passing(node: LayerNode, is_output: bool) -> bool:
    if isinstance(node.layer, ActivationLayer):
        return is_output and node.layer.activation in ("softmax", "sigmoid")
    return node.layer.type in PASSING_TYPES or isinstance(node.layer, Labelled)


def _settings(node: LayerNode) -> dict[str, object]:
    values = {"type": node.layer.type, **node.layer.values(), **node.settled}
    return {key: v for key, v in values.items() if not any(part in key for part in TRAINING_KEYS)}


def _weights(node: LayerNode) -> tuple[str, ...]:
    adapters = [projection.adapter for projection in node.projections if projection.adapter]
    own = {key for adapter in adapters for key in (adapter.a, adapter.b)}
    return tuple(weight.name for key, weight in node.weights.items() if key not in own)


def _difference(node: LayerNode, namesake: LayerNode | None) -> str:
    layer = f"[{node.section.name}]"
    if not namesake:
        added = "'activation' of" if node.name != node.section.name else "layer"
        return f"it has the {added} {layer}"
    wanted = _settings(namesake)
    for key, value in _settings(node).items():
        if value != wanted.get(key):
            return f"{layer} has another '{key}'"
    return f"{layer} has other inputs or weights"
