"""Cuts a graph where its frozen front ends, so that the front needs to run only once."""

from dataclasses import replace

from nntcli.config.values import Connection
from nntcli.graph.lowering import Lowering, Mode
from nntcli.graph.network import NetworkGraph, Part
from nntcli.layers.loss import Labelled
from nntcli.layers.routing import MultiOut
from nntcli.ops.controls import CLOCK


def cut_at_features(graph: NetworkGraph) -> tuple[NetworkGraph, NetworkGraph] | None:
    """The frozen front and the rest, or None if the front would have no layer with weights."""
    front: set[str] = set()
    for name in _deterministic_frozen_layers(graph):
        if all(source in front for source, _ in graph.nodes[name].inputs):
            front.add(name)
    skipped, features = set(front), dict[Connection, None]()
    for node in reversed(graph.nodes.values()):
        if node.name in skipped:
            continue
        for outlet in node.inputs:
            if isinstance(graph.nodes[outlet.layer].layer, MultiOut):
                skipped.discard(outlet.layer)  # run it again, instead of storing each copy
            elif outlet.layer in skipped:
                features[outlet] = None
    if not any(graph.nodes[name].weights for name in front):
        return None
    return (
        replace(graph, part=Part(frozenset(graph.nodes.keys() - front), ends=tuple(features))),
        replace(graph, part=Part(frozenset(skipped), given=tuple(features))),
    )


def _deterministic_frozen_layers(graph: NetworkGraph) -> list[str]:
    """The layers that are not trained, draw no random numbers, and act alike in all modes."""
    in_training, in_evaluation = (
        _tensors_read(graph, mode) for mode in (Mode.TRAIN, Mode.EVALUATE)
    )
    trained = {weight.name for weight in graph.weights if weight.is_trained}
    return [
        name
        for name, node in graph.nodes.items()
        if not (node.runs_backward or isinstance(node.layer, Labelled))
        and in_training[name] == in_evaluation[name]
        and not {CLOCK.tensor.name, *trained}.intersection(in_training[name])
    ]


def _tensors_read(graph: NetworkGraph, mode: Mode) -> dict[str, list[str]]:
    """The names of the tensors that each layer's forward pass reads."""
    lowering = Lowering(graph, mode, 1, update=lambda *unused: ())
    lowering.step()
    return {
        name: [view.tensor.name for op in run.forward_ops for view in op.reads]
        for name, run in lowering.runs.items()
    }
