"""Sums along any axes. Long ones are cut into parts that are added in a fixed order."""

from collections.abc import Iterator

from nntcli.ops.controls import LOSS
from nntcli.ops.dividing import TASK_FLOATS, WIDEST_VECTOR, ceil_div, even_share
from nntcli.ops.formula import value
from nntcli.ops.map import assign
from nntcli.ops.op import Input, Op, Output
from nntcli.ops.tensor import SMALLEST_SLICE, Role, View, new_tensor, slicing_axis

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


def sum_of_squares(out: View, x: View) -> Iterator[Op]:
    """A large matrix is summed line by line first, which a budget can then do in slices."""
    if len(x.shape) != 2 or x.size <= SMALLEST_SLICE:
        yield Sum(out, x, squared=True)
        return
    shape = [size if axis == slicing_axis(x) else 1 for axis, size in enumerate(x.shape)]
    lines = new_tensor(f"{x.tensor.name}:squares", shape, Role.WORKSPACE)
    yield Sum(lines, x, squared=True)
    yield Sum(out, lines)


def add_to_loss(x: View, factor: float, squared: bool = False) -> Iterator[Op]:
    term = new_tensor(f"{x.tensor.name}:sum", (1,), Role.WORKSPACE)
    if squared:
        yield from sum_of_squares(term, x)
    else:
        yield Sum(term, x)
    yield assign(LOSS, value(term) * factor + LOSS)
