"""Converts convolution, pooling, batch normalization and resizing, in one or two dimensions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from nntcli.exchange.onnx.importing.draft import Draft
from nntcli.exchange.onnx.importing.forms import image_form, require
from nntcli.exchange.onnx.importing.nodes import Node, Operand
from nntcli.exchange.onnx.importing.operators.registry import (
    argument,
    constant,
    imports,
    optional,
    short,
)
from nntcli.exchange.onnx.importing.operators.shapes import IN_TRAINING_MODE
from nntcli.layers.resizing import scaled_size

SAME = ("SAME_UPPER", "SAME_LOWER")
COORDINATES = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
COORDINATES_OPSET = 11  # before it, Resize and Upsample are asymmetric and round down


class Margins(NamedTuple):
    top: int
    bottom: int
    left: int
    right: int


def _pair(values: Sequence[Any], default: int = 1) -> tuple[Any, ...]:
    """Returns the values for H and W. A 1-D signal has only W, and gets `default` for H."""
    return (default, default, *values)[-2:]


def _attribute_pair(node: Node, key: str, default: int = 1) -> tuple[int, ...]:
    return _pair(node.attributes.get(key, ()), default)


def _dilated_window(node: Node, window: Sequence[int]) -> list[int]:
    """Returns how many pixels a window spans along H and W, with its dilation."""
    dilations = _attribute_pair(node, "dilations")
    return [(taps - 1) * dilation + 1 for taps, dilation in zip(window, dilations, strict=True)]


def _needed_padding(node: Node, x: Operand, window: Sequence[int]) -> list[int]:
    """Returns the total padding along H and W that makes every output's window fit."""
    cells, windows = image_form(x).shape[1:], image_form(node.outputs[0]).shape[1:]
    sizes = zip(
        cells, windows, _attribute_pair(node, "strides"), _dilated_window(node, window), strict=True
    )
    return [max((count - 1) * stride + extent - size, 0) for size, count, stride, extent in sizes]


def _split_padding(node: Node, totals: Sequence[int]) -> Margins:
    """Halves each total. An odd pixel goes last with SAME_UPPER, and otherwise first."""
    is_upper = node.attributes["auto_pad"] == "SAME_UPPER"
    top, left = (total // 2 if is_upper else total - total // 2 for total in totals)
    return Margins(top, totals[0] - top, left, totals[1] - left)


def _explicit_margins(node: Node) -> Margins:
    pads = node.attributes.get("pads", ())
    require(node.attributes["auto_pad"] == "NOTSET" or not any(pads), "with both pads and auto_pad")
    half = len(pads) // 2
    (top, left), (bottom, right) = _pair(pads[:half], 0), _pair(pads[half:], 0)
    return Margins(top, bottom, left, right)


def _margins(draft: Draft, node: Node, x: Operand, window: Sequence[int]) -> Margins:
    stated = _explicit_margins(node)
    if node.attributes["auto_pad"] not in SAME:
        return stated
    if _attribute_pair(node, "strides") != (1, 1):  # the amounts then depend on the image's size
        draft.fix_input_shapes()
    return _split_padding(node, _needed_padding(node, x, window))


def _padding_key(margins: Margins) -> dict[str, Any]:
    top, bottom, left, right = margins
    if not any(margins):
        return {}
    return {"padding": (top, left) if (top, left) == (bottom, right) else tuple(margins)}


def _padding(draft: Draft, node: Node, x: Operand, window: Sequence[int]) -> dict[str, Any]:
    if node.attributes["auto_pad"] == "SAME_UPPER" and not any(_explicit_margins(node)):
        return {"padding": "same"}
    return _padding_key(_margins(draft, node, x, window))


def _add_image_layer(
    draft: Draft, node: Node, x: Operand, kind: str, weights: Any = None, **keys: Any
) -> None:
    layer = draft.layer_of(x, image_form(x))
    draft.add_output_layer(node, kind, [layer], weights, image_form(node.outputs[0]), **keys)


@imports("Conv", "ConvTranspose")
def _convolution(draft: Draft, node: Node, x: Operand) -> None:
    image_form(x)
    filters, bias, groups = constant(node, 1), optional(node, 2), node.attributes["group"]
    require(filters.ndim == x.rank, "whose weights do not fit")
    window = _pair(filters.shape[2:])
    filters = filters.reshape(*filters.shape[:2], *window)
    if node.kind == "Conv":
        kind, padding = "conv2d", _padding(draft, node, x, window)
    else:
        require(groups == 1, "with groups")
        kind, padding = "conv2dtranspose", _transposed_padding(node, window)
        filters = filters.transpose(1, 0, 2, 3)
    keys: dict[str, Any] = {"filters": len(filters), "kernel_size": window}
    for key, attribute in ("stride", "strides"), ("dilation", "dilations"):
        if (pair := _attribute_pair(node, attribute)) != (1, 1):
            keys[key] = pair
    keys |= padding
    if groups > 1:
        keys["groups"] = groups
    if bias is None:
        keys["disable_bias"] = True
    _add_image_layer(draft, node, x, kind, {"filter": filters, "bias": bias}, **keys)


def _transposed_padding(node: Node, window: Sequence[int]) -> dict[str, Any]:
    require("output_shape" not in node.attributes, "with output_shape")
    margins, extra = _explicit_margins(node), _attribute_pair(node, "output_padding", 0)
    if node.attributes["auto_pad"] in SAME:  # the output is `stride` times as large
        strides = _attribute_pair(node, "strides")
        totals = [
            extent - stride
            for extent, stride in zip(_dilated_window(node, window), strides, strict=True)
        ]
        require(min(totals) >= 0 and not any(extra), "with auto_pad and gaps or output_padding")
        margins = _split_padding(node, totals)
    keys = _padding_key(margins)
    if any(extra):
        keys["output_padding"] = extra
    return keys


@imports("MaxPool", "AveragePool")
def _pooling(draft: Draft, node: Node, x: Operand) -> None:
    require(_attribute_pair(node, "dilations") == (1, 1), "with dilation")
    window, auto_pad = _attribute_pair(node, "kernel_shape"), node.attributes["auto_pad"]
    keys: dict[str, Any] = {"pooling": node.kind.removesuffix("Pool").lower(), "pool_size": window}
    keys["stride"] = _attribute_pair(node, "strides")
    if node.attributes.get("ceil_mode"):
        require(auto_pad == "NOTSET", "with both ceil_mode and auto_pad")
        keys["ceil_mode"] = True
    layer = draft.layer_of(x, image_form(x))
    if not node.attributes.get("count_include_pad"):
        keys |= _padding(draft, node, x, window)
    elif any(margins := _margins(draft, node, x, window)):  # the zeros count, so pad first
        top, bottom, left, right = margins
        if "ceil_mode" in keys:  # no window may start in the padding
            rows, columns = _needed_padding(node, x, window)
            bottom, right = min(bottom, max(rows - top, 0)), min(right, max(columns - left, 0))
            draft.fix_input_shapes()
        layer = draft.add_for(node, "pad", [layer], height=(top, bottom), width=(left, right))
    draft.add_output_layer(node, "pooling2d", [layer], None, image_form(node.outputs[0]), **keys)


@imports("GlobalAveragePool", "GlobalMaxPool")
def _global_pooling(draft: Draft, node: Node, x: Operand) -> None:
    pooling = "global_max" if node.kind == "GlobalMaxPool" else "global_average"
    _add_image_layer(draft, node, x, "pooling2d", pooling=pooling)


@imports("BatchNormalization")
def _batch_normalization(draft: Draft, node: Node, x: Operand) -> None:
    # From opset 7 to 13, training mode shows only in the extra outputs for the statistics.
    has_statistics = any(output.name for output in node.outputs[1:])
    is_training = node.attributes.get("training_mode") or node.attributes.get("is_test") == 0
    require(not (is_training or has_statistics), IN_TRAINING_MODE)
    require(node.attributes.get("spatial", 1), "with spatial = 0")
    names = "gamma", "beta", "moving_mean", "moving_variance"
    weights: dict[str, Any] = {name: constant(node, number) for number, name in enumerate(names, 1)}
    epsilon = short(node.attributes["epsilon"])
    if x.rank == 2 and x.batch_axis == 0:
        draft.add_output_layer(
            node, "batch_normalization", [draft.layer_of(x)], weights, axis=3, epsilon=epsilon
        )
    else:
        _add_image_layer(draft, node, x, "batch_normalization", weights, axis=1, epsilon=epsilon)


@imports("Resize", "Upsample")
def _resize(draft: Draft, node: Node, x: Operand) -> None:
    old, new = image_form(x).shape, image_form(node.outputs[0]).shape
    keys = _interpolation(node) | _resize_target(draft, node, x)
    require(old.channels == new.channels, "along the channels")
    if node.attributes.get("antialias") and keys["method"] == "bilinear":
        require(new.height >= old.height and new.width >= old.width, "with antialiasing")
        draft.fix_input_shapes()
    if node.opset < COORDINATES_OPSET and keys["method"] == "nearest":
        require(
            min(keys["scale"]) >= 1, f"that shrinks by nearest before opset {COORDINATES_OPSET}"
        )
    if _is_upsampling(keys):
        factors = tuple(map(int, keys["scale"]))
        _add_image_layer(draft, node, x, "upsample2d", upsample=keys["method"], kernel_size=factors)
    else:
        _add_image_layer(draft, node, x, "resize", **keys)


def _interpolation(node: Node) -> dict[str, Any]:
    mode, attributes = node.attributes["mode"], node.attributes
    coordinates = attributes.get("coordinate_transformation_mode", "asymmetric")
    require(mode in ("nearest", "linear"), f"with the mode {mode}")
    require(coordinates in COORDINATES, f"with {coordinates} coordinates")
    if mode == "linear":
        return {"method": "bilinear", "coordinates": coordinates}
    rounding = attributes.get("nearest_mode", "floor")
    return {"method": "nearest", "coordinates": coordinates, "rounding": rounding}


def _resize_target(draft: Draft, node: Node, x: Operand) -> dict[str, Any]:
    old, new = image_form(x).shape[1:], image_form(node.outputs[0]).shape[1:]
    if (sizes := node.shape_argument) and sizes.sizes != (0,):
        policy = node.attributes.get("keep_aspect_ratio_policy", "stretch")
        require(policy == "stretch", "that keeps the aspect ratio")
        # The sizes may be worked out from the input's, or leave an axis as it is.
        if any(axis.is_dynamic for axis in image_form(node.outputs[0])[1:]):
            draft.fix_input_shapes()
        return {"size": new}
    axes = [axis % x.rank for axis in node.attributes.get("axes", range(x.rank))]
    given = argument(node, "scales", 1 if node.opset < COORDINATES_OPSET else 2)
    by_axis = dict(zip(axes, given, strict=True))
    batch, channels, *spatial = (short(by_axis.get(axis, 1)) for axis in range(x.rank))
    require(batch == channels == 1, "along the batch or the channels")
    scales = _pair(spatial)
    is_exact = all(abs(n * s - m) < 1e-3 for n, s, m in zip(old, scales, new, strict=True))
    is_aligned = node.attributes.get("coordinate_transformation_mode") == "align_corners"
    agrees = tuple(map(scaled_size, old, scales)) == new and (is_exact or not is_aligned)
    require(agrees, "with scales on which runtimes disagree (give sizes instead)")
    return {"scale": scales}


def _is_upsampling(keys: dict[str, Any]) -> bool:
    """Whether the faster upsample2d layer computes the same."""
    if "scale" not in keys or any(scale != int(scale) for scale in keys["scale"]):
        return False
    is_centred = keys["coordinates"].endswith("half_pixel")
    if keys["method"] == "bilinear":
        return bool(is_centred)
    if is_centred:
        return keys["rounding"] in ("round_prefer_floor", "round_prefer_ceil")
    return (keys["coordinates"], keys["rounding"]) == ("asymmetric", "floor")


@imports("log_mel")
def _log_mel(draft: Draft, node: Node, x: Operand) -> None:
    require(x.batch_axis == 0, "along the batch")
    draft.add_output_layer(node, node.kind, [draft.layer_of(x)], **node.attributes)
