"""Graph: walks from a tensor back to the nodes that made it. Patterns are written with it."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nntcli.exchange.onnx.importing.forms import UnmappableError
from nntcli.exchange.onnx.importing.nodes import Node, Operand


def expect(condition: object) -> None:
    """Ends the attempt to match a pattern, unless the condition holds."""
    if not condition:
        raise UnmappableError("that matches no pattern")


class Graph:
    """All methods look through the nodes that pass their input on unchanged."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self._producers = {output.name: node for node in nodes for output in node.outputs}

    def origin(self, operand: Operand) -> Operand:
        while (node := self._producers.get(operand.name)) and _changes_nothing(node):
            operand = node.given[0]
        return operand

    def are_same(self, first: Operand, second: Operand) -> bool:
        return self.origin(first).name == self.origin(second).name and first.shape == second.shape

    def find(self, operand: Operand, *kinds: str) -> Node | None:
        """Returns the node that makes the operand, if it has one of these kinds."""
        node = self._producers.get(self.origin(operand).name)
        if not node or node.kind not in kinds:
            return None
        has_shapes = all(each.shape is not None for each in (*node.given, *node.outputs))
        return node if has_shapes else None

    def match(self, operand: Operand, *kinds: str) -> Node:
        """Like `find`, for a part of a pattern that is not optional."""
        node = self.find(operand, *kinds)
        expect(node)
        assert node
        return node

    def folded_nodes(self, constant: Operand) -> list[Node]:
        """Returns the nodes that a constant was computed by, from shapes and other constants."""
        found: dict[str, Node] = {}
        pending = [constant]
        while pending:
            operand = pending.pop()
            node = self._producers.get(operand.name)
            if node and operand.constant is not None and operand.name not in found:
                found[operand.name] = node
                pending += node.given
        return list(found.values())

    def with_constant(self, operand: Operand, kind: str) -> tuple[Operand, Operand | None]:
        """Splits `x + constant` or `x * constant` into the two. Anything else gives itself."""
        if node := self.find(operand, kind):
            for x, other in both_orders(node):
                if x.constant is None and other.constant is not None and x.shape == operand.shape:
                    return x, other
        return operand, None

    def unscaled(self, operand: Operand) -> tuple[Operand, float]:
        """Returns x and a number whose product is the operand."""
        x, other = self.with_constant(operand, "Mul")
        factor = scalar(other)
        if (node := self.find(operand, "Div")) and (divisor := scalar(node.given[1])):
            x, factor = node.given[0], 1 / divisor
        if factor is None or x.shape != operand.shape:
            return operand, 1.0
        x, earlier = self.unscaled(x)
        return x, earlier * factor


def both_orders(node: Node) -> list[tuple[Operand, Operand]]:
    first, second = node.given
    return [(first, second), (second, first)]


def scalar(operand: Operand | None) -> float | None:
    """Returns the value of a constant that is one number, at every size of the model's inputs."""
    array = fixed_values(operand)
    return float(array.item()) if array is not None and array.size == 1 else None


def fixed_values(operand: Operand | None) -> NDArray[Any] | None:
    """Returns the values of a constant that does not change with the size of the model's inputs."""
    if not operand or operand.on_batch.exists or operand.on_sizes.exists:
        return None
    return operand.constant


def are_close(first: Any, second: Any) -> bool:
    """Whether they differ by no more than a few roundings to float32."""
    return bool(np.allclose(first, second, rtol=2e-6, atol=0))


def fused(
    kind: str, replaced: Node, inputs: list[Operand | None], output: Operand, **attributes: Any
) -> Node:
    """Returns a node that takes its name from one of those that it replaces."""
    return replaced._replace(kind=kind, inputs=inputs, outputs=[output], attributes=attributes)


def _changes_nothing(node: Node) -> bool:
    if node.kind == "Cast":
        return node.given[0].dtype == node.outputs[0].dtype
    # An empty cache of keys leaves a Concat of only the new ones.
    return node.kind == "Identity" or (node.kind == "Concat" and len(node.given) == 1)
