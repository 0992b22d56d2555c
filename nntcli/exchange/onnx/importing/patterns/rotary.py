"""Rotary positions: their operators, and the keys that reproduce their tables."""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nntcli.exchange.description import Values
from nntcli.exchange.onnx.importing.folding import unbroadcast
from nntcli.exchange.onnx.importing.nodes import Operand
from nntcli.exchange.onnx.importing.patterns.graph import Graph, are_close, both_orders, expect
from nntcli.exchange.onnx.importing.patterns.movements import traced
from nntcli.layers.rotary import RotatingLayer

ANGLE_TOLERANCE = 1e-6  # relative to the angle, which the graph has rounded to float32
ORIGINAL_LENGTHS = [2**power for power in range(3, 21)]


class Rotation(NamedTuple):
    input: Operand
    keys: Values


def rotation(graph: Graph, operand: Operand) -> Rotation | None:
    """x * cos + [-second half of x, first half of x] * sin, where x is [..., T, d]."""
    if not (total := graph.find(operand, "Add")):
        return None
    for first, second in both_orders(total):
        x, cos = graph.with_constant(first, "Mul")
        turned, sin = graph.with_constant(second, "Mul")
        if cos and sin and graph.find(turned, "Concat") and _is_turned(graph, turned, x):
            return Rotation(x, _keys(_frequencies(_table(cos, x), _table(sin, x))))
    return None


def _is_turned(graph: Graph, turned: Operand, x: Operand) -> bool:
    concat, width = graph.match(turned, "Concat"), x.sizes[-1]
    negation = graph.find(concat.given[0], "Neg")
    if not negation or concat.attributes["axis"] not in (-1, x.rank - 1) or width % 2:
        return False
    source, layout = traced(graph, x)
    halves = [range(width // 2, width), range(width // 2)]
    parts = [traced(graph, each) for each in (negation.given[0], *concat.given[1:])]
    return parts == [(source, layout.sliced(-1, half)) for half in halves]


def _table(operand: Operand, x: Operand) -> NDArray[Any]:
    """Returns the [T, d] values that all samples and heads share."""
    assert operand.constant is not None
    expect(x.rank > 1 and operand.sizes[-2:] == x.sizes[-2:] and x.sizes[-2] > 1)
    table: NDArray[Any] = operand.constant[(0,) * (operand.rank - 2)]
    expect((unbroadcast(operand.constant) == table).all())
    return table.astype(np.float64)


def _frequencies(cos: NDArray[Any], sin: NDArray[Any]) -> NDArray[Any]:
    """Reads them from position 1, and checks that they give both tables."""
    frequencies = np.arctan2(sin[1], cos[1])[: cos.shape[1] // 2]
    angles = np.outer(range(len(cos)), np.tile(frequencies, 2))
    errors = np.hypot(cos - np.cos(angles), sin - np.sin(angles))
    expect((frequencies > 0).all() and (errors <= ANGLE_TOLERANCE * (1 + angles)).all())
    return np.asarray(frequencies)


def _keys(frequencies: NDArray[Any]) -> Values:
    def fits(keys: Values) -> bool:
        return are_close(RotatingLayer(**keys).frequencies(2 * len(frequencies)), frequencies)

    keys = next(filter(fits, _candidates(frequencies)), {})
    expect(keys)
    return keys


def _candidates(frequencies: NDArray[Any]) -> Iterator[Values]:
    """Yields the keys that might give these frequencies, the simplest first.

    The ratio of two frequencies that were scaled alike gives the base.
    """
    count = len(frequencies)
    expect(count > 1)
    pairs = (0, count - 1), (0, 1), (count - 2, count - 1)
    estimates = [(frequencies[a] / frequencies[b]) ** (count / (b - a)) for a, b in pairs]
    for digits, estimate in product(range(1, 8), estimates):
        base = _rounded(estimate, digits)
        factor = _rounded(base ** (1 / count - 1) / frequencies[-1], 5)
        yield {"rotary_base": base}
        scaled = {"rotary_base": base, "rotary_scaling": "linear", "rotary_factor": factor}
        yield scaled
        for length in ORIGINAL_LENGTHS:
            yield scaled | {"rotary_scaling": "llama3", "rotary_original_length": length}


def _rounded(number: float, digits: int) -> float:
    return float(f"{number:.{digits}g}")
