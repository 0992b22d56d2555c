"""Error messages that point at the earlier layer that caused a mistake, not where it showed up."""

from collections.abc import Iterator, Mapping

from nntcli.config.source import Section
from nntcli.config.values import Shape
from nntcli.errors import InputError
from nntcli.graph.node import LayerNode
from nntcli.layers.activation import ActivationLayer

Finalized = Mapping[str, LayerNode]

MAX_COLOUR_CHANNELS = 4


def missing_shape_error(section: Section) -> InputError:
    hint = "Add it as channels:height:width, for example 1:28:28."
    if section.backbone:
        cause = f"starts the model, but its first layer [{section.name}] has no 'input_shape'"
        return section.backbone.error("input_shape", cause, hint)
    return section.error("input_shape", "is an input of the model, so it needs 'input_shape'", hint)


def not_probabilities_error(end: LayerNode, nodes: list[LayerNode]) -> InputError:
    """Explains why `loss = cross` cannot be attached to the output layer `end`."""
    section, backbone = end.section, end.section.backbone
    cause = "is an output of the model, and `loss = cross` needs it to end in softmax or sigmoid"
    softmax = section.dialect.setting("activation", "softmax")
    hint = f"End it with {softmax}, and nothing after that, not even `flatten`."
    by_name = {node.name: node for node in nodes}
    before = by_name[end.inputs[0].layer].layer if end.inputs else None
    function = before.activation if isinstance(before, ActivationLayer) else "none"
    if function in ("softmax", "sigmoid") and end.layer.type in ("flatten", "reshape", "dropout"):
        cause = f"`loss = cross` needs the {function} last, but a {end.layer.type} follows it"
        hint = "Move it before the last layer."
        if end.layer.type == "flatten":
            hint = "The flatten belongs before the first fully_connected layer."
        return section.error("flatten", cause, hint)
    if section is not nodes[-1].section:
        cause = f"is read by no layer, so it {cause}"
        hint = f"Name it in another layer's 'input_layers', remove it, or end it with {softmax}."
        if backbone:
            hint = (
                "A backbone is used whole. Read its last layer, or resize that layer by setting "
                f"'{section.name}.unit'."
            )
    elif end.layer.type == "log_softmax":
        hint = f"Replace it with {softmax}. The loss takes the logarithm itself."
    elif backbone and "activation" not in section.entries:
        hint = f"Add {backbone.dialect.setting('activation', 'softmax')} to the backbone."
        return backbone.error("backbone", f"its last layer [{section.name}] {cause}", hint)
    return section.error("activation", cause, hint)


def shape_hint(node: LayerNode, key: str, finalized: Finalized) -> str:
    """Returns a hint for a layer's error about `key` if an earlier layer caused it, or else ""."""
    kind = node.layer.type
    # If the node reads an output that does not exist, its input shapes are unknown.
    if any(output >= len(finalized[name].output_shapes) for name, output in node.inputs):
        return ""
    shapes = [finalized[name].output_shapes[output] for name, output in node.inputs]
    shapes = shapes or list(node.keys.input_shape)
    if len(shapes) not in node.layer.input_counts or (node.inputs and key == "input_shape"):
        return ""
    if kind in ("conv2d", "pooling2d") and key in ("kernel_size", "pool_size"):
        return _window_hint(node, shapes[0], finalized)
    if kind in ("concat", "addition", "add", "subtract", "multiply") and any(map(_is_flat, shapes)):
        for (name, _), shape in zip(node.inputs, shapes, strict=False):
            if not _is_flat(shape):
                source = finalized[name]
                return _flatten_hint(source, finalized) or f"Flatten [{source.section.name}] first."
    if key == "activation" and node.inputs and shapes[0].width == 1 and shapes[0].size > 1:
        return _flatten_hint(finalized[node.inputs[0].layer], finalized) or (
            "Put a flatten layer before the softmax. A layer's own 'flatten' comes after its "
            "'activation', so the softmax then needs a layer of its own."
        )
    if key == "input_layers":
        return _sequence_hint(node, shapes)
    return ""


def _flatten_hint(node: LayerNode, finalized: Finalized) -> str:
    """Names the earliest dense layer up to this node whose input was not flattened, if any."""
    hint = ""
    for each in (node, *_upstream(node, finalized)):
        if each.layer.type == "fully_connected" and not _is_flat(each.input_shapes[0]):
            hint = (
                f"[{each.section.name}] works on each row of {each.input_shapes[0]}. "
                "Put a flatten layer before it."
            )
    return hint


def _window_hint(node: LayerNode, shape: Shape, finalized: Finalized) -> str:
    """Returns a hint for a convolution or pooling window that is larger than its input."""
    earlier = list(_upstream(node, finalized))
    if _is_flat(shape):
        for each in earlier:
            if each.layer.type == "flatten":
                return f"It was flattened at [{each.section.name}]. Flatten after the convolutions."
    for channels, height, width in (earlier[-1] if earlier else node).keys.input_shape:
        if width <= MAX_COLOUR_CHANNELS < min(channels, height):
            return f"Channels come first, so 'input_shape' should be {width}:{channels}:{height}."
        if (channels, height) == (1, 1):
            return "The model's input is flat. Give 'input_shape' as C:H:W, or use conv1d."
    return ""


def _sequence_hint(node: LayerNode, shapes: list[Shape]) -> str:
    """Recurrent layers take 1:steps:features, and conv1d gives features:1:steps."""
    if node.layer.type not in ("rnn", "gru", "lstm"):
        return ""
    if shapes[0].height > 1:
        return "Reshape it to 1:steps:features first."
    setting = node.section.dialect.setting("direction", "[2, 3, 1]")
    return f"Put a permute layer with {setting} before it."


def _upstream(node: LayerNode, finalized: Finalized) -> Iterator[LayerNode]:
    """Follows each node's first input back to an input of the model."""
    while node.inputs:
        node = finalized[node.inputs[0].layer]
        yield node


def _is_flat(shape: Shape) -> bool:
    return shape.size == shape.width
