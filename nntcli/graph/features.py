"""Cuts a graph where its frozen front ends, so that the front needs to run only once."""

from dataclasses import replace

from nntcli.config.values import Connection
from nntcli.graph.lowering import Lowering, Mode
from nntcli.graph.network import NetworkGraph, Part
from nntcli.layers.loss import Labelled
from nntcli.layers.routing import MultiOut
from nntcli.ops.controls import CLOCK


def cut_at_features(graph: NetworkGraph) -> tuple[NetworkGraph, NetworkGraph] | None:
    """The front and the back; none if no layer with weights would be in the front."""
    front: set[str] = set()
    for name in _steady_layers(graph):
        if all(source in front for source, _ in graph.nodes[name].inputs):
            front.add(name)
    skipped, features = set(front), dict[Connection, None]()
    for node in reversed(graph.nodes.values()):
        for outlet in node.inputs if node.name not in skipped else ():
            if isinstance(graph.nodes[outlet.layer].layer, MultiOut):
                skipped.discard(outlet.layer)  # or each of its copies would be stored
            elif outlet.layer in skipped:
                features[outlet] = None
    if not any(graph.nodes[name].weights for name in front):
        return None
    return (
        replace(graph, part=Part(frozenset(graph.nodes.keys() - front), ends=tuple(features))),
        replace(graph, part=Part(frozenset(skipped), given=tuple(features))),
    )


def _steady_layers(graph: NetworkGraph) -> list[str]:
    """Those that learn nothing, draw no random numbers, and do in training what they do after."""
    reads = []
    for mode in (Mode.TRAIN, Mode.EVALUATE):
        (lowering := Lowering(graph, mode, 1, update=lambda *unused: ())).step()
        reads.append(
            {
                name: [view.tensor.name for op in run.forward_ops for view in op.reads]
                for name, run in lowering.runs.items()
            }
        )
    trained = {weight.name for weight in graph.weights if weight.is_trained}
    return [
        name
        for name, node in graph.nodes.items()
        if not (node.runs_backward or isinstance(node.layer, Labelled))
        and reads[0][name] == reads[1][name]
        and not {CLOCK.tensor.name, *trained}.intersection(reads[0][name])
    ]
