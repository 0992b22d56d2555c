"""Converts layer and RMS normalization."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nntcli.exchange.onnx.importing.draft import Draft
from nntcli.exchange.onnx.importing.forms import layer_axis, require
from nntcli.exchange.onnx.importing.nodes import Node, Operand
from nntcli.exchange.onnx.importing.operators.registry import imports, optional, short


@imports("LayerNormalization")
def _layer_normalization(draft: Draft, node: Node, x: Operand) -> None:
    axes = _normalized_axes(node, x)
    weights = {
        "gamma": _along(optional(node, 1), 1, x, axes),
        "beta": _along(optional(node, 2), 0, x, axes),
    }
    draft.add_output_layer(
        node,
        "layer_normalization",
        [draft.layer_of(x)],
        weights,
        axis=tuple(layer_axis(x, axis) for axis in axes),
        epsilon=short(node.attributes["epsilon"]),
    )


@imports("RMSNormalization")
def _rms_normalization(draft: Draft, node: Node, x: Operand) -> None:
    axes, epsilon = _normalized_axes(node, x), short(node.attributes["epsilon"])
    require(len(axes) == 1, "along several axes")
    weights = {"gamma": _along(optional(node, 1), 1, x, axes)}
    draft.add_output_layer(node, "rms_normalization", [draft.layer_of(x)], weights, epsilon=epsilon)


def _normalized_axes(node: Node, x: Operand) -> list[int]:
    """ONNX's operators work along `axis` and all later ones. A recognized norm lists its axes."""
    axes: list[int] = node.attributes.get("axes", [])
    if not axes:
        layer_axis(x, node.attributes["axis"])  # refuses an axis that x lacks
        axes = list(range(node.attributes["axis"] % x.rank, x.rank))
    require(x.batch_axis not in axes, "along the batch")
    return axes


def _along(weight: NDArray[Any] | None, default: int, x: Operand, axes: list[int]) -> NDArray[Any]:
    """Returns the weight with a value for each position along those axes."""
    weight = np.asarray(default if weight is None else weight)
    sizes = [size if axis in axes else 1 for axis, size in enumerate(x.sizes)]
    pairs = zip(reversed(weight.shape), reversed(sizes), strict=False)
    fits = weight.ndim <= x.rank and all(own in (1, size) for own, size in pairs)
    require(fits, "whose weights have other axes than those that it normalizes")
    return np.broadcast_to(weight, sizes)
