"""The ops that convert to and from panels, and their tasks. `ops/packing.py` has the format."""

from typing import NamedTuple

from nntcli.kernels.gather.schedule import GatherSchedule
from nntcli.kernels.schedule import TASK_FLOATS, WIDEST_VECTOR, Schedule
from nntcli.ops.axes import Axis, Table, Walk, merge, walk
from nntcli.ops.dividing import ceil_div, even_share
from nntcli.ops.dtypes import BFLOAT16, FLOAT32, INT32, Q4_0, QINT8, DType
from nntcli.ops.gather import Gather
from nntcli.ops.op import Input, MaybeInput, Multiplying, Op, Output
from nntcli.ops.packing import (
    PANEL_COLUMNS,
    VALUES,
    WORD_BYTES,
    Chunk,
    Depth,
    PackedTensor,
    block_words,
)
from nntcli.ops.tensor import Role, View, new_tensor
from nntcli.ops.window import Margins

PACKED_TYPES = (BFLOAT16, QINT8, Q4_0)
"""A kernel knows a type by its position here."""


class Layout(NamedTuple):
    """A chunk, as a kernel needs to know it."""

    type_code: int
    runs: int
    run: int
    block: int
    block_words: int
    stride: int  # from one panel to the next


def _layout(words: View, dtype: DType, depth: Depth) -> Layout:
    return Layout(PACKED_TYPES.index(dtype), *depth, block_words(dtype, depth), words.strides[0])


class Quantize(Op, kernel="quantize"):
    """x[..., run] * factors[run], rounded to int8 in blocks, into `out` at the place of `inside`.

    The rest of `out` is padding, and becomes zero.
    """

    out: Output
    inside: Output  # [..., blocks, words], in the order of its axes
    x: Input
    factors: MaybeInput
    block: int

    is_shareable = True


def quantized(x: View, block: int, factors: View | None, name: str) -> Quantize:
    """Quantizes x[..., run] into a new tensor [..., blocks, words]."""
    *rows, run = x.shape
    out = new_tensor(name, (*rows, *_block_shape(run, block)), Role.WORKSPACE, dtype=INT32)
    return Quantize(out, out, x, factors, block)


def quantized_images(
    images: View, margins: tuple[Margins, Margins], block: int, name: str
) -> Quantize:
    """Quantizes and pads the images, into [batch, height, width, blocks, words]."""
    batch, channels, height, width = images.shape
    (top, bottom), (left, right) = margins
    shape = batch, top + height + bottom, left + width + right, *_block_shape(channels, block)
    out = new_tensor(name, shape, Role.WORKSPACE, dtype=INT32)
    inside = out.slice(1, range(top, top + height)).slice(2, range(left, left + width))
    return Quantize(out, inside, images.transpose(0, 2, 3, 1), None, block)


def _block_shape(run: int, block: int) -> tuple[int, int]:
    return ceil_div(run, block), VALUES + block // WORD_BYTES


class QuantizeSchedule(Schedule[Quantize], of=Quantize):
    """A task takes some rows, and the padding after each."""

    @property
    def run(self) -> int:
        return self.op.x.shape[-1]

    @property
    def placement(self) -> tuple[Walk, Walk, int, int]:
        """The fields of the kernel's `Placement`."""
        op = self.op
        strides = zip(op.inside.strides, op.x.strides, strict=False)
        axes = merge(map(Axis, op.x.shape[:-1], strides), 0)
        return walk(axes, 1), walk(axes, 0), op.inside.offset, op.out.size

    @property
    def rows(self) -> int:
        return self.op.x.size // self.run

    @property
    def task_rows(self) -> int:
        return even_share(self.rows, max(TASK_FLOATS // self.run, 1))

    @property
    def tasks(self) -> int:
        return ceil_div(self.rows, self.task_rows)

    @property
    def workspace_bytes(self) -> int:
        """The rows' offsets in x and in `out`, and that of the row after them."""
        return 2 * 8 * (self.task_rows + 1)


class Unpack(Op, kernel="unpack"):
    """out[depth, columns] = a chunk's weights. The columns of `out` are consecutive."""

    out: Output
    words: Input
    scales: MaybeInput  # of the chunk's columns
    dtype: DType
    depth: Depth


def unpacked(out: View, weight: PackedTensor, chunk: Chunk) -> Unpack:
    return Unpack(out, chunk.words, weight.scales_of(chunk), weight.dtype, chunk.depth)


def plain_type(reader: Op, weight: PackedTensor) -> DType:
    """The narrowest type for an unpacked copy that loses nothing for the op that reads it."""
    is_rounded = isinstance(reader, Multiplying) and reader.precision is BFLOAT16
    return BFLOAT16 if is_rounded or weight.dtype is BFLOAT16 else FLOAT32


class UnpackSchedule(Schedule[Unpack], of=Unpack):
    """A task takes some blocks of the depth, in all the columns."""

    @property
    def layout(self) -> Layout:
        return _layout(self.op.words, self.op.dtype, self.op.depth)

    @property
    def columns(self) -> int:
        return self.op.out.shape[1]

    @property
    def pitch(self) -> int:
        return self.op.out.strides[0]

    @property
    def task_blocks(self) -> int:
        depth = self.op.depth
        return even_share(depth.blocks, max(4 * TASK_FLOATS // (depth.block * self.columns), 16))

    @property
    def tasks(self) -> int:
        return ceil_div(self.op.depth.blocks, self.task_blocks)


class GatherPacked(Gather, kernel="gather_packed"):
    """A `Gather` of whole rows, whose `table` is the words of a chunk with that many `columns`."""

    scales: MaybeInput = None
    dtype: DType = QINT8
    depth: Depth = Depth(0, 0, 0)
    columns: int = 0

    @property
    def table_rows(self) -> tuple[int, int]:
        return self.table.shape[0], PANEL_COLUMNS


class GatherPackedSchedule(GatherSchedule, of=GatherPacked):
    op: GatherPacked

    @property
    def table_shape(self) -> tuple[int, ...]:
        return 1, self.op.columns, self.op.depth.run

    @property
    def layout(self) -> Layout:
        return _layout(self.op.table, self.op.dtype, self.op.depth)

    @property
    def workspace_bytes(self) -> int:
        """One entry in float32, with its padding."""
        return 4 * self.op.depth.blocks * self.op.depth.block


class TransposePanels(Op, kernel="transpose_panels"):
    """Turns a qint8 chunk into that of the derivative's product, which sums over its columns.

    Run t of `out` is made from the chunk's run number `taps[t]`.
    """

    out: Output
    words: Input
    depth: Depth
    out_depth: Depth
    taps: Table


class TransposePanelsSchedule(Schedule[TransposePanels], of=TransposePanels):
    @property
    def layout(self) -> Layout:
        return _layout(self.op.words, QINT8, self.op.depth)

    @property
    def out_layout(self) -> Layout:
        return _layout(self.op.out, QINT8, self.op.out_depth)

    @property
    def tasks(self) -> int:
        return self.op.out.shape[0]


class PackPairs(Op, kernel="pack_pairs"):
    """out = the bfloat16 panels of matrix[depth, columns], which is consecutive along one axis."""

    out: Output
    matrix: Input


class Strided(NamedTuple):
    """The shape and the strides of a matrix."""

    depth: int
    columns: int
    row_stride: int
    column_stride: int


class PackPairsSchedule(Schedule[PackPairs], of=PackPairs):
    """A task makes one panel."""

    @property
    def sizes(self) -> Strided:
        return Strided(*self.op.matrix.shape, *self.op.matrix.strides)

    @property
    def panel_stride(self) -> int:
        return self.op.out.strides[0]

    @property
    def tasks(self) -> int:
        return self.op.out.shape[0]

    @property
    def workspace_bytes(self) -> int:
        """The offsets of the panel's columns and rows, and then its columns as bfloat16."""
        depth = self.op.matrix.shape[0]
        return 8 * (PANEL_COLUMNS + depth) + 4 * PANEL_COLUMNS * (depth // 2 + WIDEST_VECTOR)
