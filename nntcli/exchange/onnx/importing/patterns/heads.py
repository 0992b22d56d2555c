"""The way from a projection to the heads of a query, key or value."""

from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nntcli.exchange.description import Values
from nntcli.exchange.onnx.importing.nodes import SWAP_HEADS_AND_TIME, Operand
from nntcli.exchange.onnx.importing.patterns.graph import Graph, expect, fixed_values
from nntcli.exchange.onnx.importing.patterns.layouts import Layout
from nntcli.exchange.onnx.importing.patterns.movements import MOVING, moved
from nntcli.exchange.onnx.importing.patterns.norms import rms_norm
from nntcli.exchange.onnx.importing.patterns.projections import Projection, projection
from nntcli.exchange.onnx.importing.patterns.rotary import rotation


class HeadNorm(NamedTuple):
    gamma: NDArray[Any]
    epsilon: float


class Heads(NamedTuple):
    """A projection's output that was moved, and maybe normalized, rotated and scaled."""

    projection: Projection
    layout: Layout  # within the projection's output
    norm: HeadNorm | None = None
    rotary_keys: Values | None = None
    scale: float = 1.0
    layout_at_norm: Layout | None = None
    layout_at_rotation: Layout | None = None


def heads_of(graph: Graph, operand: Operand) -> Heads:
    """Goes back to the projection, and records each step on the way from there."""
    operand = graph.origin(operand)
    if node := graph.find(operand, *MOVING):
        heads = heads_of(graph, node.given[0])
        return heads._replace(layout=moved(heads.layout, node, operand))
    if node := rms_norm(graph, operand):
        heads, weight = heads_of(graph, node.given[0]), node.input(1)
        gamma = fixed_values(weight) if weight else np.ones(operand.sizes[-1])
        expect(not (heads.norm or heads.rotary_keys) and heads.scale == 1)
        expect(node.attributes["axis"] in (-1, operand.rank - 1))
        expect(gamma is not None and gamma.shape == operand.sizes[-1:])
        norm = HeadNorm(np.asarray(gamma), node.attributes["epsilon"])
        return heads._replace(norm=norm, layout_at_norm=heads.layout)
    if rotated := rotation(graph, operand):
        heads = heads_of(graph, rotated.input)
        expect(not heads.rotary_keys)
        return heads._replace(rotary_keys=rotated.keys, layout_at_rotation=heads.layout)
    x, factor = graph.unscaled(operand)
    if x is not operand:
        heads = heads_of(graph, x)
        return heads._replace(scale=heads.scale * factor)
    return Heads(projection(graph, operand), Layout.contiguous(operand.sizes))


def own_projection(heads: Heads, shape: tuple[int, ...]) -> Projection:
    """Checks that the heads, as `shape` [B, H, T, d], lie as the attention layer takes them.

    That is side by side in some of the projection's columns, each repeated for a group of
    neighbours. Returns the projection to just those columns.
    """
    (batch, count, length, width), whole = shape, heads.projection
    layout, all_columns = heads.layout.expanded(shape), whole.weight.shape[1]
    distinct = prod(run.size for run in layout.axes[1] if run.stride)
    columns = range(layout.offset, layout.offset + distinct * width)
    expect(columns.stop <= all_columns and prod(whole.input.sizes[:-1]) == batch * length)
    expected = (
        Layout.contiguous((batch, length, all_columns))
        .sliced(2, columns)
        .reshaped((batch, length, distinct, 1, width))
        .expanded((batch, length, distinct, count // distinct, width))
        .reshaped((batch, length, count, width))
        .transposed(SWAP_HEADS_AND_TIME)
    )
    expect(layout == expected)
    # A norm must have worked along d, and a rotation along T and d.
    for earlier, rank in (heads.layout_at_norm, 1), (heads.layout_at_rotation, 2):
        if earlier:
            expect(earlier.axes[-rank:] == layout.axes[-rank:] and earlier.offset == layout.offset)
    cut = slice(columns.start, columns.stop)
    return Projection(
        whole.node, whole.weight[:, cut], None if whole.bias is None else whole.bias[cut]
    )
