"""The log-mel spectrogram, as an export spells it."""

from math import log10
from typing import Any

import numpy as np

from nntcli.exchange.onnx.importing.nodes import Node, Operand, reduced_axes
from nntcli.exchange.onnx.importing.operators.registry import short
from nntcli.exchange.onnx.importing.patterns.graph import (
    Graph,
    are_close,
    expect,
    fixed_values,
    fused,
    scalar,
)
from nntcli.exchange.onnx.log_mel import FILTERS_NAME, filters, waves
from nntcli.layers.spectrogram import MAX_FRAME_LENGTH, SILENCE, LogMel


def log_mel(graph: Graph, node: Node) -> list[Node]:
    mel, keys = _before_logarithm(graph, node)
    power, matrix = graph.match(mel, "MatMul").given
    transform = _transform(graph, power)
    x, kernel, *bias = transform.given
    name, strides = FILTERS_NAME.fullmatch(matrix.name), transform.attributes.get("strides")
    expect(name and strides and not bias and x.sizes[1:-1] == (1, 1))
    assert name and strides
    expect(transform.attributes["auto_pad"] == "NOTSET")
    expect(not any(transform.attributes.get("pads", ())))
    expect(max(transform.attributes.get("dilations", (1,))) == 1)
    keys |= {
        "sample_rate": int(name[1]),
        "frame_length": kernel.sizes[-1],
        "hop_length": strides[-1],
        "bands": matrix.sizes[-1],
        "min_frequency": float(name[2]),
        "max_frequency": float(name[3]),
    }
    layer = LogMel(**keys)
    expect(layer.frame <= MAX_FRAME_LENGTH)
    for operand, table in ((kernel, waves(layer)), (matrix, filters(layer))):
        values = fixed_values(operand)
        expect(
            values is not None
            and values.shape == table.shape
            and np.allclose(values, table, 0, 1e-6)
        )
    return [fused("log_mel", transform, [x], node.outputs[0], **keys)]


def _before_logarithm(graph: Graph, node: Node) -> tuple[Operand, dict[str, Any]]:
    """Returns the power in the bands, and the key that says how its logarithm is taken."""
    mel, addend = graph.with_constant(node.given[0], "Add")
    epsilon = scalar(addend) or 0
    expect(epsilon > 0)
    if not (quotient := graph.find(mel, "Div")):
        return mel, {"epsilon": short(epsilon)}
    mel, floor = quotient.given
    scaled, silence = graph.with_constant(floor, "Add")
    peak, ratio = graph.unscaled(scaled)
    search = graph.match(peak, "ReduceMax")
    expect(graph.are_same(search.given[0], mel) and reduced_axes(search) == [1, 2, 3])
    expect(search.attributes["keepdims"] and are_close(scalar(silence) or 0, SILENCE))
    expect(epsilon == 1 and 0 < ratio < 1)
    return mel, {"dynamic_range": round(-10 * log10(ratio), 5)}


def _transform(graph: Graph, power: Operand) -> Node:
    """Returns the convolution whose two halves are squared and added."""
    transpose = graph.match(power, "Transpose")
    expect(list(transpose.attributes.get("perm", ())) == [0, 2, 3, 1])
    halves = graph.match(transpose.given[0], "Add").given
    split = graph.match(halves[0], "Split")
    expect([each.name for each in split.outputs] == [each.name for each in halves])
    expect(split.attributes["axis"] == 1 and halves[0].shape == halves[1].shape)
    spectrum, again = graph.match(split.given[0], "Mul").given
    expect(graph.are_same(spectrum, again))
    return graph.match(spectrum, "Conv")
