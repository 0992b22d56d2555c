"""Copies a task's part of a product's b into the order in which the product reads it."""

from nntcli.kernels.access import load, store, store_one, value_at
from nntcli.kernels.language import Floats, Ints, helper
from nntcli.kernels.matmul.tile import PANEL, Matrix, transpose_tile
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import pieces


@helper
def pack_rows(
    packed: Floats, b: Floats, b_depth: Ints, depth: int, columns: int, pitch: int
) -> None:
    """Panels [depth, PANEL or less] from a b whose columns are consecutive."""
    for k in range(depth):
        source = b + b_depth[k]
        for first in range(0, pitch, PANEL):
            width = min(PANEL, pitch - first)
            target = packed + (first * depth + k * width)
            for j in range(0, width, LANES):
                store(target + j, load(source + (first + j), columns - first - j), LANES)


@helper
def pack_columns(
    packed: Floats, b: Floats, b_depth: Ints, stride: int, depth: int, columns: int, pitch: int
) -> None:
    """The same from columns `stride` apart, by transposing runs of consecutive depth."""
    for column in range(0, columns, LANES):
        first = column // PANEL * PANEL
        width = min(PANEL, pitch - first)
        target = packed + (first * depth + column - first)
        if columns - column < LANES:
            for k in range(depth):
                store(target + k * width, 0, LANES)
        k = 0
        while k < depth:
            run = 1
            while run < min(LANES, depth - k) and b_depth[k + run] == b_depth[k] + run:
                run += 1
            source = Matrix(b + (b_depth[k] + column * stride), stride)
            transpose_tile(Matrix(target + k * width, width), source, run, columns - column)
            k += run


@helper
def pack_thin(
    packed: Floats, b: Floats, b_depth: Ints, stride: int, depth: int, columns: int
) -> None:
    """packed[columns, depth], from a b whose columns are `stride` apart."""
    for j in range(columns):
        for k in range(depth):
            store_one(packed + (j * depth + k), value_at(b + (b_depth[k] + j * stride)))


@helper
def pack(
    packed: Floats, b: Floats, b_depth: Ints, stride: int, depth: int, columns: int, is_thin: bool
) -> None:
    pitch = pieces(columns, LANES) * LANES
    if is_thin:
        pack_thin(packed, b, b_depth, stride, depth, columns)
    elif stride == 1:
        pack_rows(packed, b, b_depth, depth, columns, pitch)
    else:
        pack_columns(packed, b, b_depth, stride, depth, columns, pitch)
