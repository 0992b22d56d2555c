"""Groups the axes of any einsum into the four loops of a batched matrix product."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from nntcli.ops.axes import Axis, merge

OUT, A, B = range(3)

Layouts = tuple[tuple[Sequence[int], Sequence[int]], ...]
"""The shape and the strides of out, of a and of b."""


class Loops(NamedTuple):
    """A product's axes, grouped by the kernel's loop that walks them, each group fastest first."""

    batch: list[Axis]
    rows: list[Axis]  # of out and a alone
    columns: Axis  # consecutive in out, and so the direction of the vectors
    depth: list[Axis]  # of a and b alone; summed over


@lru_cache(maxsize=256)
def find_loops(letters: tuple[str, ...], layouts: Layouts) -> Loops:
    batch_of_b: list[Axis] = []
    batch_of_both: list[Axis] = []
    rows: list[Axis] = []
    depth: list[Axis] = []
    for letter in dict.fromkeys("".join(letters)):
        sizes, strides = set(), [0, 0, 0]
        for view, (shape, own_strides) in enumerate(layouts):
            if letter in letters[view]:
                axis = letters[view].index(letter)
                sizes.add(shape[axis])
                strides[view] = own_strides[axis]
        (size,) = sizes
        in_out, in_a, in_b = (letter in word for word in letters)
        if in_out and in_b:
            (batch_of_both if in_a else batch_of_b).append(Axis(size, tuple(strides)))
        elif in_out and in_a:
            rows.append(Axis(size, tuple(strides)))
        elif in_a and in_b:
            depth.append(Axis(size, tuple(strides)))
    batch = merge(batch_of_b + batch_of_both, OUT)
    if batch and batch[0].strides[OUT] == 1 and batch[0].strides[A] == 0:
        columns = batch.pop(0)
    else:
        columns = Axis(1, (1, 0, 1))
    return Loops(batch, merge(rows, OUT), columns, merge(depth, A))
