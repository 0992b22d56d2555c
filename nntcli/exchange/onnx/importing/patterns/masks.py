"""The masks of attention, and the softmax that they precede."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nntcli.exchange.onnx.importing.folding import unbroadcast
from nntcli.exchange.onnx.importing.nodes import Node, Operand
from nntcli.exchange.onnx.importing.patterns.graph import Graph, expect, fused, scalar

HIDING_SCORE = -1e4
"""The mildest score by which models hide a key. Its weight is then exactly 0 in float32."""

LOWEST_SCORE = np.finfo(np.float32).min


def unmasked(graph: Graph, scores: Operand) -> tuple[Operand, NDArray[np.bool_]]:
    """Goes back through constant masks. Returns the scores, and the keys that stay visible."""
    inner, addend = graph.with_constant(scores, "Add")
    choice = graph.find(scores, "Where")
    if addend:
        mask = _values(addend)
        is_visible = mask == 0
        expect(not _has_wider_window(graph, addend))
        expect((is_visible | (mask <= HIDING_SCORE)).all())
    elif choice:
        condition, inner, filling = choice.given
        is_visible = _values(condition)
        expect(not _has_wider_window(graph, condition))
        if inner.constant is not None:
            inner, filling, is_visible = filling, inner, ~is_visible
        expect(inner.shape == scores.shape and (_values(filling) <= HIDING_SCORE).all())
    else:
        return scores, np.ones((), bool)
    inner, was_visible = unmasked(graph, inner)
    return inner, is_visible & was_visible


def _has_wider_window(graph: Graph, mask: Operand) -> bool:
    """Whether the mask compares the positions of queries and keys, but to no effect at this length.

    A sliding window that is wider than the text does that, and would hide keys of a longer one.
    """
    for node in graph.folded_nodes(mask):
        if node.kind in ("Less", "LessOrEqual", "Greater", "GreaterOrEqual"):
            result = _values(node.outputs[0])
            if sum(size > 1 for size in result.shape[-2:]) == 2 and result.all() == result.any():
                return True
    return False


def unguarded(graph: Graph, weights: Operand) -> Operand:
    """Returns w of Where(IsNaN(w), 0, w), which gives zeros for a query that sees no key."""
    if not (choice := graph.find(weights, "Where")):
        return weights
    condition, zero, inner = choice.given
    expect(graph.are_same(graph.match(condition, "IsNaN").given[0], inner) and scalar(zero) == 0)
    return inner


def softmax_scores(graph: Graph, weights: Operand) -> Operand:
    """Returns the input of a Softmax along the last axis."""
    node = graph.match(weights, "Softmax")
    expect(node.attributes["axis"] in (-1, weights.rank - 1))
    return node.given[0]


def masked_softmax(graph: Graph, node: Node) -> list[Node]:
    """Softmax(scores + mask), for a mask that the attention layer has no key for.

    If each query sees some key, the guard against NaN can go, and the mask can be finite, as a
    weight must be.
    """
    output = node.outputs[0]
    weights = unguarded(graph, output)
    softmax, masked = graph.match(weights, "Softmax"), softmax_scores(graph, weights)
    scores, addend = graph.with_constant(masked, "Add")
    if not addend or np.isfinite(mask := _values(addend)).all():
        return [softmax._replace(outputs=[output])]
    expect(mask.ndim and np.isfinite(mask).any(axis=-1).all())
    finite = addend._replace(constant=np.broadcast_to(np.maximum(mask, LOWEST_SCORE), addend.sizes))
    total = masked._replace(name=f"{output.name}#scores")
    return [
        fused("Add", graph.match(masked, "Add"), [scores, finite], total),
        softmax._replace(inputs=[total], outputs=[output]),
    ]


def _values(operand: Operand) -> NDArray[Any]:
    expect(operand.constant is not None)
    assert operand.constant is not None
    return unbroadcast(operand.constant)
