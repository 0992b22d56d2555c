"""Turns the graph for one text into the graph for a batch of `Packed` texts."""

from dataclasses import replace

from nntcli.config.spec import ModelSpec
from nntcli.config.values import Connection, Shape
from nntcli.errors import InputError
from nntcli.graph.finalize import Sizing, finalize
from nntcli.graph.network import NetworkGraph
from nntcli.graph.node import CommonKeys, LayerNode
from nntcli.layers.context import InitLayerContext, RunLayerContext
from nntcli.layers.dense import FullyConnected
from nntcli.layers.layer import Layer, Ops
from nntcli.layers.preprocessing import InputLayer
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
        numbers, *picking = _picking_rows(head, graph.nodes[head.inputs[0].layer], scored)
        place = ordered.index(head)
        ordered[place : place + 1] = numbers, *picking
        inputs.append(numbers)
    sizing = Sizing({first.name: Shape(1, 1, tokens)}, {first.name: 3}, slots=slots)
    resized = finalize(ordered, spec.model, sizing)
    nodes = {
        old.name: replace(resized[old.name], weights=old.weights, dtype=old.dtype)
        for old in ordered
    }
    result = replace(
        graph,
        nodes=nodes,
        inputs=[nodes[node.name] for node in inputs],
        losses=[nodes[node.name] for node in graph.losses],
        slots=slots,
    )
    _check_ends(result, spec)
    of_tokens = {node.name for node in result.losses if not result.is_pooled(node.name)}
    return replace(result, class_number_losses=graph.class_number_losses | of_tokens)


def language_head(graph: NetworkGraph) -> LayerNode | None:
    """The dense layer that makes the logits of a language model's only loss."""
    if len(graph.losses) != 1 or not graph.per_token_losses:
        return None
    head = graph.nodes[graph.losses[0].inputs[0].layer]
    return head if isinstance(head.layer, FullyConnected) and head.inputs else None


def _picking_rows(head: LayerNode, source: LayerNode, count: int) -> list[LayerNode]:
    """The input of row numbers, the layer that picks those rows, and the head that reads them."""
    keys = CommonKeys(input_shape=(Shape(1, 1, count),))
    numbers = LayerNode(f"{head.name}/row_numbers", InputLayer(), head.section, (), keys)
    sources = head.inputs[0], Connection(numbers.name)
    rows = LayerNode(f"{head.name}/scored_rows", PickRows(), head.section, sources)
    head = replace(head, inputs=(Connection(rows.name),))
    return [replace(numbers, dtype=INT32), replace(rows, dtype=source.dtype), head]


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
    if not all(graph.is_pooled(end.layer) for end in graph.part.ends):
        cause = "on texts, 'cache_features' needs all layers up to the pooling to be frozen"
        hint = "Set `freeze_before` to a later layer and use no dropout before it, or remove it."
        raise spec.model_section.error("cache_features", cause, hint)
