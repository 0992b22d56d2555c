"""Frozen weights that are kept in the order that dot-product instructions read them.

Layers and their ops see such a weight as a row-major matrix [depth, columns], or as any view of
one. Its values are really in `chunks`, and `kernels/packed/` rewrites each op to read those.

A chunk is a list of *panels* of 16 columns. A panel is a list of *lines* of 16 words, one word
for each column, and a word holds neighbouring values of its column, the first in its lowest bits:

    bfloat16   2 values in a word
    qint8      4 signed values in a word. The weight is value * scales[column]
    q4_0       8 signed values in a word. The weight is value * its block's scale for that column.
               Byte i of a word holds values i and i + 4, the first in its lower half. The 4 lines
               of a block of 32 values are followed by their 16 scales, as float16

The depth is made of runs, such as the channels at each tap of a filter. Each run is padded with
zeros to whole blocks, and the last panel is padded with zeros to 16 columns.

Activations that meet a quantized weight are rounded to int8 in the same blocks. The words of such a
block are a float32 scale, -128 times the sum of its values as an int32, and then the values, from
-127 to 127.

Weight files of format 5 hold chunks as they are, so the layout of a weight's words is a file
format, and must not change. The sizes of chunks and of qint8's blocks may: a file records its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from nntcli.ops.dividing import ceil_div, cut, even_share
from nntcli.ops.dtypes import BFLOAT16, INT32, Q4_0, QINT8, DType
from nntcli.ops.op import Op
from nntcli.ops.tensor import Role, Tensor, View, new_tensor

PANEL_COLUMNS = 16
WORD_BYTES = 4

Q4_0_LINES = 4
Q4_0_VALUE_WORDS = Q4_0_LINES * PANEL_COLUMNS  # of a block in a panel; its scales follow them
Q4_0_WORDS = Q4_0_VALUE_WORDS + PANEL_COLUMNS // 2

SCALE, OFFSET, VALUES = range(3)
"""Where those words start in a block of quantized activations."""

CHUNK_VALUES = 2**22
"""About the most values in a chunk. A memory budget needs only one chunk in memory at a time."""
CHUNK_MULTIPLE = 64  # of columns, or of blocks
TALL = 4  # with more rows than this for each column, a matrix is cut along its rows

# The most activations that share a scale when they meet a qint8 weight. Smaller blocks are more
# exact and slower. Matrices get shorter ones, since a few of a language model's values are huge.
MATRIX_BLOCK, FILTER_BLOCK = 64, 128


class Depth(NamedTuple):
    """How the summed axis of a packed matrix is divided."""

    runs: int
    run: int  # values, without the padding
    block: int  # values; it fills whole words

    @property
    def size(self) -> int:
        return self.runs * self.run

    @property
    def run_blocks(self) -> int:
        return ceil_div(self.run, self.block)

    @property
    def blocks(self) -> int:
        return self.runs * self.run_blocks


class Chunk(NamedTuple):
    words: View  # int32 [panels, words in a panel]; it is the whole of its tensor
    depth: Depth
    rows: range  # of the matrix
    columns: range


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class PackedTensor(Tensor):
    """It has no memory of its own: `stored` lists the tensors that a run must keep."""

    depth: Depth
    columns: int
    is_table: bool  # an embedding's, which layers see transposed, as row-major [columns, depth]
    chunks: tuple[Chunk, ...]  # they divide either the rows or the columns
    scales: View | None  # float32 [columns], for qint8

    @property
    def stored(self) -> list[View]:
        views = [chunk.words for chunk in self.chunks]
        return [*views, self.scales] if self.scales else views

    def scales_of(self, chunk: Chunk) -> View | None:
        return self.scales.slice(0, chunk.columns) if self.scales else None


def packed_reads(op: Op) -> list[PackedTensor]:
    tensors = (view.tensor for view in op.reads)
    return list({tensor: None for tensor in tensors if isinstance(tensor, PackedTensor)})


def pack(view: View, dtype: DType, is_table: bool = False) -> View:
    """The same view of a packed tensor.

    `view` is a matrix [inputs, outputs], filters in FILTER_LAYOUT, or a table [entries, width].
    """
    is_filter = len(view.shape) == 4
    runs, run, columns = matrix_sizes(view.shape, is_table)
    depth = divide_depth(runs, run, dtype, FILTER_BLOCK if is_filter else MATRIX_BLOCK)
    if not (is_filter or is_table) and run > TALL * columns:
        row_ranges = _cut_evenly(run, columns, CHUNK_MULTIPLE * depth.block)
        parts = [(rows, range(columns)) for rows in row_ranges]
    else:
        column_ranges = _cut_evenly(columns, depth.size, CHUNK_MULTIPLE)
        parts = [(range(depth.size), part) for part in column_ranges]
    return view._replace(tensor=new_packed_tensor(view.tensor.name, dtype, is_table, depth, parts))


def matrix_sizes(shape: tuple[int, ...], is_table: bool) -> tuple[int, int, int]:
    """The runs, the values in a run, and the columns, of a weight that has this shape in a file."""
    if len(shape) == 4 or is_table:
        return prod(shape[2:]), shape[1], shape[0]
    return 1, shape[0], shape[1]


def new_packed_tensor(
    name: str, dtype: DType, is_table: bool, depth: Depth, parts: Sequence[tuple[range, range]]
) -> PackedTensor:
    """`parts` are the rows and the columns of each chunk, in order."""
    columns = parts[-1][1].stop
    chunks = []
    for number, (rows, own_columns) in enumerate(parts):
        own_depth = depth._replace(run=len(rows) // depth.runs)
        words = new_panels(f"{name}:chunk{number}", Role.WEIGHT, dtype, own_depth, len(own_columns))
        chunks.append(Chunk(words, own_depth, rows, own_columns))
    return PackedTensor(
        name,
        depth.size * columns,
        Role.WEIGHT,
        dtype,
        depth=depth,
        columns=columns,
        is_table=is_table,
        chunks=tuple(chunks),
        scales=new_tensor(f"{name}:scales", (columns,), Role.WEIGHT) if dtype is QINT8 else None,
    )


def divide_depth(runs: int, run: int, dtype: DType, longest_block: int) -> Depth:
    if dtype is BFLOAT16:  # nothing shares a scale, so only the very end is padded
        return Depth(1, runs * run, block=2)
    if dtype is Q4_0:
        return Depth(runs, run, Q4_0.block_values)
    return Depth(runs, run, even_share(run, longest_block, WORD_BYTES))


def block_words(dtype: DType, depth: Depth) -> int:
    """The words that one block takes in a panel."""
    return dtype.bytes_of(depth.block) * PANEL_COLUMNS // WORD_BYTES


def new_panels(name: str, role: Role, dtype: DType, depth: Depth, columns: int) -> View:
    shape = ceil_div(columns, PANEL_COLUMNS), depth.blocks * block_words(dtype, depth)
    return new_tensor(name, shape, role, dtype=INT32)


def _cut_evenly(length: int, breadth: int, multiple: int) -> list[range]:
    """Cuts one axis of a matrix, whose other has `breadth` values, into the ranges of chunks."""
    return cut(length, even_share(length, max(CHUNK_VALUES // breadth, multiple), multiple))
