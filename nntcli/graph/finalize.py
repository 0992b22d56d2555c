"""Settles each node's shapes, types and weights, and whether the backward pass reaches it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import prod

from nntcli.config.mistakes import Mistakes
from nntcli.config.source import SectionError
from nntcli.config.spec import ModelKeys
from nntcli.config.values import Shape
from nntcli.graph.diagnosis import shape_hint
from nntcli.graph.node import LayerNode
from nntcli.graph.precision import LayerTypes, choose_types, output_dtype
from nntcli.graph.sequences import accept_packed
from nntcli.layers.context import InitLayerContext
from nntcli.layers.dense import WeightLayer
from nntcli.layers.layer import MANY, SUMMARY
from nntcli.layers.loss import Labelled
from nntcli.layers.weight import Weight
from nntcli.ops.tensor import PLAIN, View

MAX_VALUES = 2**31 - 1
"""The limit for a weight, and for one sample of a layer's output."""


@dataclass(frozen=True)
class Sizing:
    """Sizes that replace those of the model file, for one compilation of the model."""

    input_shapes: Mapping[str, Shape] = field(default_factory=dict)
    position_axes: Mapping[str, int] = field(default_factory=dict)
    """The inputs that are part of a sequence, or several sequences, and along which axis."""
    capacity: int = 0  # for incremental inference, the length of the whole sequence
    lasting: dict[str, View] = field(default_factory=dict)
    """Compilations that are given the same dictionary have the same weights and caches."""
    slots: int = 0  # if those inputs are `Packed`, the most sequences that they hold
    cached_samples: int = 0  # for incremental inference, the largest batch
    unrounded: frozenset[str] = frozenset()  # weights that another compilation trains


def finalize(ordered: list[LayerNode], model: ModelKeys, sizing: Sizing) -> dict[str, LayerNode]:
    """Reports the mistakes of all branches together. Layers after a faulty one are skipped."""
    used_outputs: dict[str, int] = {}
    for node in ordered:
        for source, output in node.inputs:
            used_outputs[source] = max(used_outputs.get(source, 0), output + 1)
    done: dict[str, LayerNode] = {}
    weights: dict[str, dict[str, Weight]] = {}
    types = choose_types(ordered, model)
    with Mistakes() as mistakes:
        for node in ordered:
            if any(source not in done for source, _ in node.inputs):
                continue
            sources = [done[source] for source, _ in node.inputs]
            try:
                used = used_outputs.get(node.name, 0)
                settled = _finalize(node, sources, used, weights, model, types[node.name], sizing)
            except SectionError as error:
                hint = shape_hint(node, error.key, done)
                mistakes.add(node.section.error(error.key, error.problem, hint) if hint else error)
                continue
            with mistakes.collecting():
                _check(settled, sources)
                done[node.name] = settled
                weights[node.name] = settled.weights
    return done


def _finalize(
    node: LayerNode,
    sources: list[LayerNode],
    used_outputs: int,
    earlier_weights: Mapping[str, Mapping[str, Weight]],
    model: ModelKeys,
    types: LayerTypes,
    sizing: Sizing,
) -> LayerNode:
    keys, shapes = node.keys, _input_shapes(node, sources, sizing)
    axes = [source.position_axis for source in sources] or [sizing.position_axes.get(node.name)]
    init = InitLayerContext(
        section=node.section,
        name=node.name,
        weight_scope=node.weight_scope,
        inputs=[shape._replace(height=1) for shape in shapes] if keys.distribute else shapes,
        used_outputs=used_outputs,
        batch_size=model.batch_size,
        trainable=keys.trainable,
        clip_norm=model.clip_grad_by_norm or keys.clip_grad_by_norm,
        rate_factor=keys.learning_rate_factor,
        weight_type=types.weight,
        weight_dtype=types.trained,
        activation_dtype=types.activation,
        input_function=sources[0].function if sources else "none",
        position_axes=axes,
        capacity=sizing.capacity,
        cached_samples=sizing.cached_samples,
        lasting=sizing.lasting,
        earlier_weights=earlier_weights,
        layout=sources[0].layout if sources else PLAIN,
    )
    packed_axis = accept_packed(node, init, sizing.slots) if sizing.slots else None
    result = node.layer.finalize(init)
    outputs = [result] if isinstance(result, Shape) else result
    if keys.distribute:
        if len(shapes) != 1 or any(shape[:2] != (1, 1) for shape in (*init.inputs, *outputs)):
            cause = "'distribute' needs one input of one channel, and a layer from rows to rows"
            raise node.section.error("distribute", cause)
        init.layout = init.input_layout = PLAIN
        outputs = [shape._replace(height=shapes[0].height) for shape in outputs]
    return replace(
        node,
        input_shapes=tuple(shapes),
        output_shapes=tuple(outputs),
        layout=init.layout,
        input_layout=init.input_layout or init.layout,
        dtype=output_dtype(init, sources),
        weight_type=init.weight_type,  # the layer may have chosen its own
        precision=LayerTypes(init.weight_type, types.activation).precision,
        function=init.function,
        position_axis=packed_axis if sizing.slots else _position_axis(node, init),
        takes_packed=bool(init.slots),
        caches=init.caches,
        limits=init.limits,
        weights=init.weights,
        settled=init.settled,
        depends_on_data=_depends_on_data(node, sources),
        needs_derivative=any(source.runs_backward for source in sources),
    )


def _depends_on_data(node: LayerNode, sources: list[LayerNode]) -> bool:
    if isinstance(node.layer, WeightLayer):
        return False
    return not sources or any(source.depends_on_data for source in sources)


def _position_axis(node: LayerNode, init: InitLayerContext) -> int | None:
    """For incremental inference: the axis along which the outputs are part of the sequence."""
    axes = set(init.position_axes) - {None}
    if not axes:
        return None
    if axes == {SUMMARY}:
        return SUMMARY
    if SUMMARY in axes:
        raise init.cannot_increment("each position would see a summary of later ones")
    if node.keys.distribute and axes == {2}:
        return 2
    return node.layer.increment(init)


def _input_shapes(node: LayerNode, sources: list[LayerNode], sizing: Sizing) -> list[Shape]:
    shapes = []
    for source, (_, output) in zip(sources, node.inputs, strict=True):
        if output >= (count := len(source.output_shapes)):
            cause = f"'{source.section.name}' has no output {output}"
            raise node.section.error("input_layers", cause, f"It has {count}, counted from 0.")
        shapes.append(source.output_shapes[output])
    stated = list(node.keys.input_shape)
    if node.name in sizing.input_shapes:
        stated = [sizing.input_shapes[node.name]]
    if shapes and stated and shapes != stated and not sizing.input_shapes:
        cause = f"receives {', '.join(map(str, shapes))}, not {', '.join(map(str, stated))}"
        raise node.section.error("input_shape", cause, "Remove 'input_shape': it is worked out.")
    shapes = shapes or stated
    if len(shapes) not in node.layer.input_counts:
        raise _input_count_error(node, len(shapes))
    return shapes


def _input_count_error(node: LayerNode, given: int) -> SectionError:
    counts = node.layer.input_counts
    takes = str(counts.start)
    if counts.stop == MANY:
        takes += " or more"
    elif len(counts) > 1:
        takes += f" to {counts[-1]}"
    hint = "Join several with an addition or concat layer." if counts.stop == 2 else ""
    if given < counts.start:
        hint = "List them in 'input_layers'; a layer may be listed more than once."
    cause = (
        f"has {given} {'input' if given == 1 else 'inputs'}, but {node.layer.type} takes {takes}"
    )
    return node.section.error("input_layers", cause, hint)


def _check(node: LayerNode, sources: list[LayerNode]) -> None:
    shapes = [
        *node.input_shapes,
        *node.output_shapes,
        *(w.view.shape for w in node.weights.values()),
    ]
    if (size := max(map(prod, shapes))) > MAX_VALUES:
        raise node.section.error(
            "", f"needs a tensor of {size:,} values; the limit is {MAX_VALUES:,}"
        )
    for source in sources:
        if isinstance(source.layer, Labelled):
            cause = f"reads the loss layer '{source.name}', which must be an end of the model"
            raise node.section.error("input_layers", cause, "Give it other 'input_layers'.")
    if node.needs_derivative and not node.layer.passes_derivative:
        cause = f"follows a trained layer, but {node.layer.type} passes no derivative back"
        raise node.section.error(
            "type", cause, "Give it 'input_shape', or freeze the layers before it."
        )
