"""What the kernel hands to each of its strategies.

A strategy has a function `multiply_NAME(b, sums, before, a, ...)`, which computes

    sums[rows, b.columns] = before[rows, b.columns] + a[rows, b.depth] @ b

`sums` and `before` may be the same matrix. They have room for `b.width` columns and for an even
number of rows, and `a` lists its rows up to a multiple of TILE_ROWS. A strategy that reads a packed
copy of b also has a function `pack_NAME(b)`, which is called once for all the rows of a task.
"""

from typing import NamedTuple

from nntcli.kernels.language import Floats, Ints
from nntcli.kernels.matmul.tile import Matrix


class Block(NamedTuple):
    """Some rows and columns of b. Element (k, j) is at values[offsets[k] + j * column_stride]."""

    values: Floats  # in b's own type
    offsets: Ints
    column_stride: int
    first_k: int  # the row of b that it starts at
    depth: int
    columns: int
    width: int  # the columns, rounded up to whole vectors
    packed: Floats  # room for depth * width floats
    in_place: Matrix  # the same elements, for the strategies that do not pack them
