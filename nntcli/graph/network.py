"""The compiled graph: finalized nodes in execution order, and its inputs, labels and outputs."""

from collections.abc import Iterator
from dataclasses import dataclass

from nntcli.config.spec import ModelSpec
from nntcli.config.values import Connection
from nntcli.errors import nearest
from nntcli.graph.finalize import finalize
from nntcli.graph.node import LayerNode, create_node
from nntcli.graph.order import topological_order
from nntcli.graph.realizers import attach_loss, realize
from nntcli.layers.loss import Loss
from nntcli.layers.weight import Weight
from nntcli.ops.op import Phase


@dataclass(frozen=True)
class NetworkGraph:
    nodes: dict[str, LayerNode]  # in execution order
    inputs: list[LayerNode]
    losses: list[LayerNode]  # in the order of their labels
    outputs: list[Connection]

    @property
    def weights(self) -> list[Weight]:
        """In the order of a .bin file."""
        return [weight for node in self.nodes.values() for weight in node.weights.values()]

    def execution_order(self, training: bool) -> Iterator[tuple[LayerNode, Phase]]:
        """A layer is updated as soon as its derivative, the last reader of its weights, is done."""
        for node in self.nodes.values():
            yield node, Phase.FORWARD
        for node in reversed(self.nodes.values()) if training else ():
            if node.trained_weights:
                yield node, Phase.CALC_GRADIENT
            if node.needs_derivative:
                yield node, Phase.CALC_DERIVATIVE
            if node.trained_weights:
                yield node, Phase.APPLY_GRADIENT


def compile_graph(spec: ModelSpec, with_loss: bool = True) -> NetworkGraph:
    listed_inputs = {connection.layer for connection in spec.model.input_layers}
    written = realize([create_node(section) for section in spec.layers], listed_inputs)
    topological_order(written)  # a cycle is refused before the stray outputs that it causes
    ends = _ends(written)
    if with_loss and spec.model.loss != "none":
        written = attach_loss(written, spec.model.loss)
    nodes = finalize(topological_order(written))

    # A loss stands in for the layer that it was attached to, among outputs and labels alike.
    by_section = {end.section.name: nodes[end.name] for end in _ends(written)}
    ends = [by_section[end.section.name] for end in ends]
    in_execution_order = spec.model_section.dialect.lists_in_execution_order
    candidates = list(nodes.values()) if in_execution_order else [nodes[n.name] for n in written]
    inputs = [node for node in candidates if not node.inputs]
    losses = [node for node in candidates if isinstance(node.layer, Loss)]
    if not in_execution_order:
        positions = {section.name: index for index, section in enumerate(spec.layers)}
        losses.sort(key=lambda node: positions[node.section.name])
    return NetworkGraph(
        nodes,
        _as_listed(spec, "input_layers", inputs),
        _as_listed(spec, "label_layers", losses) if with_loss else [],
        [Connection(end.name, output) for end in ends for output in range(len(end.output_shapes))],
    )


def _ends(nodes: list[LayerNode]) -> list[LayerNode]:
    used = {source for node in nodes for source, _ in node.inputs}
    return [node for node in nodes if node.name not in used]


def _as_listed(spec: ModelSpec, key: str, nodes: list[LayerNode]) -> list[LayerNode]:
    """The nodes in the order that the model's `key` gives, if it gives one."""
    listed = [connection.layer for connection in getattr(spec.model, key)]
    by_name = {node.section.name: node for node in nodes} | {node.name: node for node in nodes}
    for name in listed:
        if name not in by_name:
            raise spec.model_section.error(
                key, f"'{name}' cannot be in {key}", nearest(name, by_name)
            )
    ordered = [by_name[name] for name in listed] or nodes
    if len(ordered) != len(nodes) or set(ordered) != set(nodes):
        names = ", ".join(node.section.name for node in nodes)
        raise spec.model_section.error(key, f"{key} must list each of these once: {names}")
    return ordered
