"""The ends of a text model: learned positions, and pooling over a text's tokens."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nntcli.exchange.onnx.importing.nodes import (
    RESHAPING,
    Node,
    Operand,
    constant_operand,
    reduced_axes,
)
from nntcli.exchange.onnx.importing.patterns.graph import Graph, expect, fused


def learned_positions(graph: Graph, node: Node) -> list[Node]:
    """Constants that are added to a token embedding, one of them with a row for each position.

    Those with one row for all positions, such as the first token type's, are added to that table.
    """
    output, addends = node.outputs[0], []
    expect(output.rank == 3 and output.sizes[1] > 1)
    x, addend = graph.with_constant(output, "Add")
    while addend:
        addends.append(addend)
        x, addend = graph.with_constant(x, "Add")
    expect(graph.match(graph.unscaled(x)[0], "Gather").given[0].constant is not None)
    tables = [_table(graph, each, output) for each in addends]
    lengths = [len(table) for table in tables if len(table) > 1]
    expect(lengths)
    positions = sum(table[: min(lengths)] for table in tables)
    layer = fused("positional_embedding", node, [x], output, positions=positions)
    return [layer._replace(module=f"{node.module}.positions")]


def _table(graph: Graph, addend: Operand, output: Operand) -> NDArray[Any]:
    """Returns a row for each position that the file has one for, or one row for all."""
    assert addend.constant is not None
    samples = np.broadcast_to(addend.constant, output.sizes)
    rows: NDArray[Any] = samples[0]
    expect((samples == rows).all())
    lookup = graph.find(addend, "Gather")
    if not lookup:
        expect(addend.on_batch.values is None and addend.on_sizes.values is None)
        return rows[:1] if (rows == rows[0]).all() else rows
    table, index = (np.asarray(each.constant) for each in lookup.given)
    expect(table.shape[1:] == rows.shape[1:] and lookup.attributes["axis"] == 0)
    expect(index.min() >= 0)
    start = index.flat[0]
    if (index == start).all():
        return rows[:1]
    expect(np.array_equal(table[start : start + len(rows)], rows))
    return table[start:]


def last_token(graph: Graph, node: Node) -> list[Node]:
    """x[range(B), each text's last position], with x as it is or flattened to [B * T, D]."""
    (x, index), output = node.given, node.outputs[0]
    if node.kind == "Gather":
        x = graph.match(x, *RESHAPING).given[0]
    expect(x.rank == 3 and index.constant is not None)
    expect(index.on_sizes.values is not None or not x.on_sizes.axes[1])  # it is last at any length
    batch, length, width = x.sizes
    if node.kind == "Gather":
        expect(node.attributes["axis"] == 0 and node.given[0].shape == (batch * length, width))
        last = np.arange(batch) * length + length - 1
    else:
        expect(not node.attributes.get("batch_dims"))
        last = np.array([[sample, length - 1] for sample in range(batch)])
    expect(np.array_equal(np.asarray(index.constant), last))
    end = constant_operand(f"{output.name}#index", np.array(-1))
    return [fused("Gather", node, [x, end], output, axis=1)]


def masked_mean(graph: Graph, node: Node) -> list[Node]:
    """sum(x * mask) / sum(mask), where the mask is all ones since texts have no padding."""
    total, count = graph.match(node.given[0], "ReduceSum"), node.given[1].constant
    x, mask = graph.with_constant(total.given[0], "Mul")
    expect(mask and np.all(mask.constant == 1) and x.rank == 3 and reduced_axes(total) == [1])
    expect(count is not None and (count == x.sizes[1]).all())
    expect(node.outputs[0].shape == total.outputs[0].shape)
    inputs = [x, *total.inputs[1:]]
    return [total._replace(kind="ReduceMean", inputs=inputs, outputs=node.outputs)]
