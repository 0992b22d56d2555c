"""Sums along any axes."""

from collections.abc import Iterator

from nntcli.ops.controls import LOSS
from nntcli.ops.formula import value
from nntcli.ops.map import assign
from nntcli.ops.op import Input, Op, Output
from nntcli.ops.tensor import SMALLEST_SLICE, Role, View, new_tensor, slicing_axis


class Sum(Op, kernel="add_up"):
    """out = the sums of x, or of its squares, along the axes on which `out` is broadcast to x."""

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
