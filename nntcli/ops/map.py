"""The op that evaluates formulas over strided views. It also fills, copies and converts."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from nntcli.ops.dtypes import INT32, NOISE, POSITION
from nntcli.ops.formula import Formula, Operation, Term, in_order, value
from nntcli.ops.op import Inputs, Op, Outputs
from nntcli.ops.tensor import Layout, Role, Tensor, View, new_tensor


class Line(NamedTuple):
    """One step of `Code`."""

    operation: Operation
    operands: tuple[int, ...]  # the numbers of earlier lines
    leaf: float = 0  # a constant, or the number of the view that is loaded or stored


class Code(NamedTuple):
    """Formulas as straight-line code. It names views by number, so equal formulas compare equal."""

    lines: tuple[Line, ...]
    results: tuple[int, ...]  # the line of each formula


class Map(Op, kernel="map_tiles"):
    """outputs = formulas of the inputs. All its views have one shape. `assign` makes it.

    Values are computed as float32, whatever their views' types. A value that is stored as an
    integer loses its fraction. A Map that only copies integers is exact, also from 2^24 on.
    """

    outputs: Outputs
    inputs: Inputs
    code: Code

    may_overwrite = ("inputs",)

    @cached_property
    def formulas(self) -> list[Formula]:
        return _decode(self.code, self.inputs)

    @property
    def is_copy(self) -> bool:
        is_one_load = len(self.outputs) == len(self.code.lines) == len(self.inputs) == 1
        return is_one_load and self.inputs[0].tensor.role is not Role.VIRTUAL

    @property
    def copies_integers(self) -> bool:
        if any(view.tensor.dtype is not INT32 for view in self.outputs + self.inputs):
            return False
        return all(line.operation is Operation.LOAD for line in self.code.lines)

    @property
    def is_flat(self) -> bool:
        """Whether all views are dense and laid out alike, so that their shape does not matter."""
        first = self.outputs[0]
        return first.is_dense and all(view.walks_like(first) for view in self.inputs + self.outputs)

    @property
    def label(self) -> str:
        return "copy" if self.is_copy else f"map({self.summary})"

    @property
    def summary(self) -> str:
        """The names of its operations, each once."""
        used = [line.operation for line in self.code.lines if line.operands]
        return " ".join(operation.name.lower() for operation in dict.fromkeys(used))


def assign(out: View, term: Term) -> Map:
    """out = term. Views in the term are broadcast to the shape of `out`."""
    return assign_all({out: term})


def assign_all(terms: Mapping[View, Term]) -> Map:
    """Several assignments in one pass. All terms see the outputs' old values."""
    code, inputs = _encode([value(term) for term in terms.values()])
    shape = next(iter(terms)).shape
    return Map(tuple(terms), tuple(view.broadcast(shape) for view in inputs), code)


def positions(shape: Sequence[int], axis: int) -> Formula:
    """Each element's index along an axis."""
    tensor = Tensor("position", shape[axis], Role.VIRTUAL, POSITION)
    strides = tuple(int(other == axis) for other in range(len(shape)))
    return value(View(tensor, tuple(shape), strides))


def noise(name: str, shape: Sequence[int], layout: Layout | None = None) -> View:
    """Random numbers in [0, 1), each a hash of the clock, the name and the element's offset.

    So there is no generator to save or to share among threads, and no mask needs to be stored.
    """
    return new_tensor(name, shape, Role.VIRTUAL, layout, NOISE)


def _encode(formulas: Sequence[Formula]) -> tuple[Code, list[View]]:
    """Returns the code, in which equal subexpressions are merged, and the views that it loads."""
    lines: dict[Line, int] = {}
    views: dict[View, int] = {}
    numbers: dict[Formula, int] = {}
    for part in in_order(formulas):
        leaf = views.setdefault(part.leaf, len(views)) if isinstance(part.leaf, View) else part.leaf
        line = Line(part.operation, tuple(numbers[operand] for operand in part.operands), leaf)
        numbers[part] = lines.setdefault(line, len(lines))
    return Code(tuple(lines), tuple(numbers[formula] for formula in formulas)), list(views)


def _decode(code: Code, views: Sequence[View]) -> list[Formula]:
    parts: list[Formula] = []
    for operation, operands, leaf in code.lines:
        source = views[int(leaf)] if operation is Operation.LOAD else leaf
        parts.append(Formula(operation, *(parts[line] for line in operands), leaf=source))
    return [parts[line] for line in code.results]
