"""What the float32 method hands to each of its strategies.

A strategy has a function `multiply_NAME(b, sums, before, a, ...)`, as `task.py` describes it. One
that reads a packed copy of b also has `pack_NAME(b)`, which serves all of a task's rows.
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
    in_place: Matrix  # the same elements, for the strategies that do not pack; float32 only
