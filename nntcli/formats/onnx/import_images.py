"""The operators that take channels, and one or two spatial axes after them."""

from typing import Any

from nntcli.config.values import Shape
from nntcli.formats.onnx.draft import Draft, require
from nntcli.formats.onnx.importers import constant, imports, optional, short
from nntcli.formats.onnx.nodes import Node, Operand


def image_shape(x: Operand) -> Shape:
    """A signal's one spatial axis is W."""
    require(len(x.shape or ()) in (3, 4), "with other than one or two spatial axes")
    _, channels, *sizes = x.shape or ()
    return Shape(channels, *(1, *sizes)[-2:])


def _pair(node: Node, key: str) -> tuple[int, ...]:
    return (1, 1, *node.attributes.get(key, ()))[-2:]


def _window_keys(node: Node, x: Operand, window: tuple[int, ...]) -> dict[str, Any]:
    """Stride, dilation and padding, where they are not the usual ones."""
    pads, mode = node.attributes.get("pads", [0, 0]), node.attributes["auto_pad"]
    require(mode != "SAME_LOWER", "with auto_pad = SAME_LOWER")
    (top, left), (bottom, right) = (
        (0, *half)[-2:] for half in (pads[: len(pads) // 2], pads[len(pads) // 2 :])
    )
    if node.attributes.get("ceil_mode"):  # the last windows may overhang
        cells, windows = image_shape(x)[1:], image_shape(node.outputs[0])[1:]
        bottom, right = (
            max((count - 1) * stride + taps - size - before, 0)
            for count, stride, taps, size, before in zip(
                windows, _pair(node, "strides"), window, cells, (top, left), strict=True
            )
        )
        require(bottom < window[0] and right < window[1], "whose last window holds only padding")
    padding = (top, left) if (top, left) == (bottom, right) else (top, bottom, left, right)
    keys = {"stride": _pair(node, "strides"), "dilation": _pair(node, "dilations")}
    keys = {key: pair for key, pair in keys.items() if pair != (1, 1)}
    if mode == "SAME_UPPER" or any(padding):
        return keys | {"padding": "same" if mode == "SAME_UPPER" else padding}
    return keys


def _map(draft: Draft, node: Node, x: Operand, kind: str, weights: Any = None, **keys: Any) -> None:
    layer = draft.layer_of(x, image_shape(x))
    draft.map(node, kind, [layer], weights, image_shape(node.outputs[0]), **keys)


@imports("Conv", "ConvTranspose")
def _convolution(draft: Draft, node: Node, x: Operand) -> None:
    filters, bias, groups = constant(node, 1), optional(node, 2), node.attributes["group"]
    filters = filters.reshape(*filters.shape[:2], -1, filters.shape[-1])
    if node.kind == "ConvTranspose":
        is_plain = not (
            any(node.attributes.get("output_padding", ())) or "output_shape" in node.attributes
        )
        require(
            is_plain and groups == 1 and node.attributes["auto_pad"] in ("NOTSET", "VALID"),
            "with groups, or more than plain padding",
        )
        filters = filters.transpose(1, 0, 2, 3)
    keys = {"filters": len(filters), "kernel_size": filters.shape[2:]}
    keys |= _window_keys(node, x, filters.shape[2:])
    keys |= ({"groups": groups} if groups > 1 else {}) | (
        {"disable_bias": True} if bias is None else {}
    )
    kind = "conv2d" if node.kind == "Conv" else "conv2dtranspose"
    _map(draft, node, x, kind, {"filter": filters, "bias": bias}, **keys)


@imports("MaxPool", "AveragePool")
def _pooling(draft: Draft, node: Node, x: Operand) -> None:
    keys = {"stride": (1, 1)} | _window_keys(node, x, window := _pair(node, "kernel_shape"))
    require("dilation" not in keys and len(node.outputs) == 1, "with dilation, or with indices")
    counts_padding = any(node.attributes.get("pads", ())) or keys.get("padding") == "same"
    require(
        not (counts_padding and node.attributes.get("count_include_pad")), "that counts its padding"
    )
    _map(draft, node, x, "pooling2d", pooling=node.kind[:-4].lower(), pool_size=window, **keys)


@imports("GlobalAveragePool", "GlobalMaxPool")
def _global_pooling(draft: Draft, node: Node, x: Operand) -> None:
    _map(draft, node, x, "pooling2d", pooling=f"global_{node.kind[6:-4].lower()}")


@imports("BatchNormalization")
def _batch_normalization(draft: Draft, node: Node, x: Operand) -> None:
    require(not node.attributes.get("training_mode"), "in training mode; export after model.eval()")
    names = "gamma", "beta", "moving_mean", "moving_variance"
    weights: dict[str, Any] = {name: constant(node, number) for number, name in enumerate(names, 1)}
    epsilon = short(node.attributes["epsilon"])
    if len(x.shape or ()) == 2:
        draft.map(
            node, "batch_normalization", [draft.layer_of(x)], weights, axis=3, epsilon=epsilon
        )
    else:
        _map(draft, node, x, "batch_normalization", weights, axis=1, epsilon=epsilon)
