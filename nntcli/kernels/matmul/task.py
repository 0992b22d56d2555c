"""What the product's loops hand to a method of multiplying.

A task computes some rows and columns of the output, one block of the depth at a time. A method has
two functions. `prepare(a, b, block, settings)` packs what needs packing, and returns what
`multiply(prepared, sums, before, top, rows)` needs to compute, for the task's rows from `top` on,

    sums[rows, columns] = before[rows, columns] + a[rows, depth] @ b[depth, columns]

`sums` and `before` may be the same matrix. They have room for `Task.width` columns and for an even
number of rows.
"""

from typing import NamedTuple

from nntcli.kernels.language import Floats, Ints
from nntcli.kernels.matmul.parameters import Walks
from nntcli.kernels.matmul.tile import Matrix


class Task(NamedTuple):
    """One task's share of each loop."""

    part: int  # of the depth
    first_plane: int
    end_plane: int
    top: int
    rows: int
    left: int
    columns: int
    width: int  # the columns, rounded up to whole vectors
    first_k: int
    end_k: int


class Scratch(NamedTuple):
    """The regions of a thread's workspace. The first four hold offsets."""

    out_rows: Ints
    a_rows: Ints  # listed up to a multiple of TILE_ROWS
    a_depth: Ints
    b_depth: Ints
    start: Floats  # what each row's sums start from: the bias, or zeros
    scale: Floats
    shift: Floats  # the bias, if it is added after a scale
    packed: Floats  # for the method's own use
    sums: Floats


class DepthBlock(NamedTuple):
    """A range of the depth, in one matrix of the batch."""

    task: Task
    a_offset: int  # of that matrix
    b_offset: int
    first_k: int
    depth: int
    is_listed: bool  # the scratch has this range's offsets already, from the task's last matrix
    walks: Walks
    scratch: Scratch


class Strip(NamedTuple):
    """A few of a task's rows, which are multiplied by a block of b together."""

    rows: int
    corner: int  # row i starts at corner + offsets[i] of the output
    offsets: Ints
    sums: Matrix  # in the workspace
