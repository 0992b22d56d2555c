"""Turns the graph for one text into the graph for a batch of `Packed` texts."""

from dataclasses import replace

from nntcli.config.spec import ModelSpec
from nntcli.config.values import Connection, Shape
from nntcli.errors import InputError
from nntcli.graph.finalize import Sizing, finalize
from nntcli.graph.network import NetworkGraph
from nntcli.graph.node import CommonKeys, LayerNode
from nntcli.layers.activation import ActivationLayer
from nntcli.layers.context import InitLayerContext, RunLayerContext
from nntcli.layers.dense import FullyConnected
from nntcli.layers.layer import SUMMARY, Layer, Ops
from nntcli.layers.loss import Labelled
from nntcli.layers.preprocessing import InputLayer
from nntcli.layers.sequence_pooling import SequencePooling
from nntcli.ops.dtypes import INT32
from nntcli.ops.gather import Gather
from nntcli.ops.tensor import PLAIN


class PickRows(Layer):
    """Keeps the rows of the first input whose numbers the second input lists."""

    type = "pick_rows"
    input_counts = range(2, 3)

    def finalize(self, init: InitLayerContext) -> Shape:
        init.layout = PLAIN
        return init.input._replace(height=init.inputs[1].width)

    def forward(self, run: RunLayerContext) -> Ops:
        (rows, numbers), width = run.inputs, run.output.shape[3]
        out, table = run.output.reshape(1, -1, width), rows.reshape(1, -1, width)
        yield Gather(out, table, numbers.reshape(1, -1, 1), run.samples)

    def pack(self, init: InitLayerContext) -> int | None:
        return 2


def for_texts(
    graph: NetworkGraph, spec: ModelSpec, tokens: int, slots: int, scored: int
) -> NetworkGraph:
    """The same weights and controls, in a step of one sample of that many tokens and slots.

    If fewer tokens are `scored`, only their rows go through the `language_head`. A second input
    then lists them, and the labels are theirs.
    """
    first, *others = graph.inputs
    if others or [s[:2] for s in first.input_shapes] != [(1, 1)]:
        hint = "A text model has one input, of token numbers: 1:1:T for up to T tokens."
        raise InputError(spec.path, "the model's inputs cannot take a text", hint)
    ordered, inputs = list(graph.nodes.values()), [first]
    if scored < tokens and (head := language_head(graph)):
        keys = CommonKeys(input_shape=(Shape(1, 1, scored),))
        name = f"{head.name}/scored_rows"
        numbers = LayerNode(name, InputLayer(), head.section, (), keys, dtype=INT32)
        ordered = [numbers, *_with_layer_before(head, PickRows(), graph, Connection(name))]
        inputs.append(numbers)
    sizing = Sizing({first.name: Shape(1, 1, tokens)}, {first.name: 3}, slots=slots)
    result = _finalized(replace(graph, inputs=inputs), ordered, spec, sizing)
    _check_ends(result, spec)
    of_tokens = {node.name for node in result.losses if not result.is_pooled(node.name)}
    return replace(result, class_number_losses=graph.class_number_losses | of_tokens)


def at_last_token(graph: NetworkGraph, spec: ModelSpec) -> NetworkGraph:
    """Only the last row goes through the dense layer at the end of a language model, if any."""
    head = graph.nodes[graph.outputs[0].layer]
    while isinstance(head.layer, ActivationLayer | Labelled):
        head = graph.nodes[head.inputs[0].layer]
    if not isinstance(head.layer, FullyConnected):
        return graph
    ordered = _with_layer_before(head, SequencePooling(pooling="last"), graph)
    return _finalized(graph, ordered, spec, Sizing())


def language_head(graph: NetworkGraph) -> LayerNode | None:
    """The dense layer that makes the logits of a language model's only loss."""
    if len(graph.losses) != 1 or not graph.per_token_losses:
        return None
    head = graph.nodes[graph.losses[0].inputs[0].layer]
    return head if isinstance(head.layer, FullyConnected) and head.inputs else None


def _with_layer_before(
    head: LayerNode, layer: Layer, graph: NetworkGraph, *other_inputs: Connection
) -> list[LayerNode]:
    """The graph's nodes, with one for that layer between the head and its input."""
    name, (source,) = f"{head.name}/{layer.type}", head.inputs
    dtype = graph.nodes[source.layer].dtype
    node = LayerNode(name, layer, head.section, (source, *other_inputs), dtype=dtype)
    ordered = list(graph.nodes.values())
    place = ordered.index(head)
    ordered[place : place + 1] = node, replace(head, inputs=(Connection(name),))
    return ordered


def _finalized(
    graph: NetworkGraph, ordered: list[LayerNode], spec: ModelSpec, sizing: Sizing
) -> NetworkGraph:
    """The graph of those nodes, with their new shapes. They keep their weights and types."""
    resized = finalize(ordered, spec.model, sizing)
    nodes = {
        old.name: replace(resized[old.name], weights=old.weights, dtype=old.dtype)
        for old in ordered
    }
    return replace(
        graph,
        nodes=nodes,
        inputs=[nodes[node.name] for node in graph.inputs],
        losses=[nodes[node.name] for node in graph.losses],
        slots=sizing.slots,
    )


def _check_ends(graph: NetworkGraph, spec: ModelSpec) -> None:
    for node in graph.losses:
        if graph.is_pooled(node.name):
            continue
        if node.name not in graph.per_token_losses.intersection(graph.token_means):
            cause = "on texts, a loss for each token must be the mean cross entropy of a softmax"
            hint = "Use `loss: cross` with no `loss_reduction`, or add a sequence_pooling layer."
            raise node.section.error("", cause, hint)
        if node.name in graph.class_weights:
            cause = "'class_weight' needs a label for each text, and not for each token"
            raise spec.model_section.error("class_weight", cause, "Remove it.")
    for node in (graph.nodes[end.layer] for end in graph.outputs):
        if node.position_axis not in (2, SUMMARY):
            raise node.section.error("", "has no result for each text or for each of its tokens")
    if not all(graph.is_pooled(end.layer) for end in graph.part.ends):
        cause = "on texts, 'cache_features' needs all layers up to the pooling to be frozen"
        hint = "Set `freeze_before` to a later layer and use no dropout before it, or remove it."
        raise spec.model_section.error("cache_features", cause, hint)
