"""Builds an ONNX graph with Python expressions: each operation on a Value appends a node."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper


class Versions(NamedTuple):
    opset: int
    ir: int


class Builder:
    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.initializers: dict[str, TensorProto] = {}
        self.scope = ""
        self.versions = Versions(opset=20, ir=9)
        self._counts = Counter[str]()

    def op(self, kind: str, *inputs: "Operand", **attributes: Any) -> "Value":
        return self.ops(kind, 1, *inputs, **attributes)[0]

    def ops(self, kind: str, count: int, *inputs: "Operand", **attributes: Any) -> list["Value"]:
        """Appends a node that has `count` outputs, and returns them."""
        sources = ["" if each is None else self.value(each).name for each in inputs]
        names = [self._name(kind) for _ in range(count)]
        self.nodes.append(helper.make_node(kind, sources, names, names[0], **attributes))
        return [Value(self, name) for name in names]

    def value(self, operand: "Operand", name: str = "", dtype: str = "float32") -> "Value":
        """Returns a Value as it is, and stores anything else as an initializer.

        A list holds indices or sizes and becomes int64. Other constants get `dtype`.
        """
        if isinstance(operand, Value):
            return operand
        name = name or self._name("constant")
        if name not in self.initializers:
            array = np.asarray(operand, np.int64 if isinstance(operand, list) else dtype)
            self.initializers[name] = numpy_helper.from_array(array, name)
        return Value(self, name)

    def shared(self, table: np.ndarray[Any, Any]) -> "Value":
        """A float32 constant that is stored once, however many layers use it."""
        checksum = sha256(f"{table.shape}".encode() + table.tobytes()).hexdigest()
        return self.value(table, f"/shared/{checksum[:16]}")

    def _name(self, kind: str) -> str:
        name = f"/{self.scope}/{kind}"
        earlier = self._counts[name]
        self._counts[name] += 1
        return f"{name}_{earlier}" if earlier else name


@dataclass(frozen=True)
class Value:
    """A tensor in the graph that is being built."""

    builder: Builder
    name: str

    def then(self, kind: str, *others: "Operand", **attributes: Any) -> "Value":
        """Applies the operator `kind`, with this value as its first input."""
        return self.builder.op(kind, self, *others, **attributes)

    def __add__(self, other: "Operand") -> "Value":
        return self.then("Add", other)

    def __sub__(self, other: "Operand") -> "Value":
        return self.then("Sub", other)

    def __mul__(self, other: "Operand") -> "Value":
        return self.then("Mul", other)

    def __truediv__(self, other: "Operand") -> "Value":
        return self.then("Div", other)

    def __matmul__(self, other: "Operand") -> "Value":
        return self.then("MatMul", other)

    def reshape(self, *shape: int) -> "Value":
        return self.then("Reshape", list(shape))

    def transpose(self, *axes: int) -> "Value":
        return self if list(axes) == sorted(axes) else self.then("Transpose", perm=axes)

    def parts(self, axis: int, count: int) -> list["Value"]:
        return self.builder.ops("Split", count, self, axis=axis, num_outputs=count)

    def slice(self, axis: int, start: int, end: int) -> "Value":
        return self.then("Slice", [start], [end], [axis])

    def where(self, then: "Operand", otherwise: "Operand") -> "Value":
        return self.then("Where", then, otherwise)


Operand = Value | float | list[int] | np.ndarray[Any, Any] | None


def joined(values: Sequence[Value], axis: int) -> Value:
    return values[0].then("Concat", *values[1:], axis=axis) if len(values) > 1 else values[0]
