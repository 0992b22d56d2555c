"""Settles each node's shapes, layout and weights, and whether the backward pass reaches it."""

from dataclasses import replace
from math import prod

from nntcli.config.values import Shape
from nntcli.graph.node import LayerNode
from nntcli.layers.context import InitLayerContext
from nntcli.layers.layer import MANY
from nntcli.layers.loss import Loss
from nntcli.layers.routing import MultiOut, Reshaping
from nntcli.ops.tensor import PLAIN

MOST_VALUES = 2**31 - 1
"""In a weight, or in one sample of a layer's output."""


def finalize(ordered: list[LayerNode]) -> dict[str, LayerNode]:
    used_outputs: dict[str, int] = {}
    for node in ordered:
        for source, output in node.inputs:
            used_outputs[source] = max(used_outputs.get(source, 0), output + 1)
    done: dict[str, LayerNode] = {}
    for node in ordered:
        sources = [done[source] for source, _ in node.inputs]
        shapes = _input_shapes(node, sources)
        layout = sources[0].layout if sources else PLAIN
        used = used_outputs.get(node.name, 0)
        init = InitLayerContext(node.name, node.section, shapes, used, node.keys.trainable, layout)
        outputs = node.layer.finalize(init)
        done[node.name] = node = replace(
            node,
            input_shapes=tuple(shapes),
            output_shapes=(outputs,) if isinstance(outputs, Shape) else tuple(outputs),
            layout=init.layout,
            weights=init.weights,
            settled=init.settled,
            needs_derivative=any(source.runs_backward for source in sources),
        )
        _check(node, done)
    return done


def final_activation(node: LayerNode, nodes: dict[str, LayerNode]) -> str:
    """The function that was last applied to what a node reads."""
    while node.inputs:
        node = nodes[node.inputs[0].layer]
        if not isinstance(node.layer, MultiOut | Reshaping):
            return str(getattr(node.layer, "activation", "none"))
    return "none"


def _input_shapes(node: LayerNode, sources: list[LayerNode]) -> list[Shape]:
    shapes = []
    for source, (_, output) in zip(sources, node.inputs, strict=True):
        if output >= (count := len(source.output_shapes)):
            cause = f"'{source.section.name}' has no output {output}"
            raise node.section.error("input_layers", cause, f"It has {count}, counted from 0.")
        shapes.append(source.output_shapes[output])
    stated = list(node.keys.input_shape)
    if shapes and stated and shapes != stated:
        cause = f"receives {', '.join(map(str, shapes))}, not {', '.join(map(str, stated))}"
        raise node.section.error("input_shape", cause, "Remove 'input_shape': it is worked out.")
    counts, shapes = node.layer.input_counts, shapes or stated
    if len(shapes) not in counts:
        most = "or more" if counts.stop == MANY else f"to {counts[-1]}" if len(counts) > 1 else ""
        cause = f"has {len(shapes)} inputs, but {node.layer.type} takes {counts.start} {most}"
        hint = "Join several with an addition or concat layer." if counts.stop == 2 else ""
        raise node.section.error("input_layers", cause.strip(), hint)
    return shapes


def _check(node: LayerNode, nodes: dict[str, LayerNode]) -> None:
    shapes = [
        *node.input_shapes,
        *node.output_shapes,
        *(w.view.shape for w in node.weights.values()),
    ]
    if (size := max(map(prod, shapes))) > MOST_VALUES:
        raise node.section.error(
            "", f"needs a tensor of {size:,} values; the limit is {MOST_VALUES:,}"
        )
    if node.needs_derivative and not node.layer.passes_derivative:
        cause = f"follows a trained layer, but {node.layer.type} passes no derivative back"
        raise node.section.error(
            "type", cause, "Give it 'input_shape', or freeze the layers before it."
        )
    if isinstance(node.layer, Loss) and "none" != node.layer.activation == final_activation(
        node, nodes
    ):
        function = node.layer.activation
        cause = f"{node.layer.type} applies {function} itself, so {function} would be applied twice"
        raise node.section.error("type", cause, f"Remove the {function} before it.")
