"""Sums along any axes. Long ones are cut into parts that are added in a fixed order."""

from collections.abc import Iterator

from nntcli.ops.controls import LOSS
from nntcli.ops.dividing import TASK_FLOATS, WIDEST_VECTOR, ceil_div, even_share
from nntcli.ops.formula import value
from nntcli.ops.map import assign
from nntcli.ops.op import Input, Op, Output
from nntcli.ops.tensor import Role, View, new_tensor

MOST_PARTS = 64
LEAST_PART = 64


def part_size(length: int, width: int) -> int:
    """How many of `length` rows of `width` values go into each partial sum."""
    fitting = TASK_FLOATS // max(width, WIDEST_VECTOR)
    return even_share(length, max(fitting, ceil_div(length, MOST_PARTS), LEAST_PART))


class Sum(Op, kernel="add_up"):
    """Along the axes of x where `out`, broadcast to its shape, repeats."""

    out: Output
    x: Input
    squared: bool = False

    def in_parts(self) -> Iterator[Op]:
        return self._schedule().expand()  # type: ignore[no-any-return]


def add_to_loss(x: View, factor: float, squared: bool = False) -> Iterator[Op]:
    term = new_tensor(f"{x.tensor.name}:sum", (1,), Role.WORKSPACE)
    yield Sum(term, x, squared)
    yield assign(LOSS, value(term) * factor + LOSS)
