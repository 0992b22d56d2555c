"""Turns a matrix product on a packed weight into one product for each of its chunks.

The forward product reads a chunk's panels in place. The derivative sums over the chunk's columns
instead, so it needs a transposed copy. That of a qint8 chunk stays in integers, because the
columns' scales can go into the other factor. The other types are unpacked.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import gcd
from typing import NamedTuple

from nntcli.kernels.matmul.dot_schedule import (
    PAIRED_TYPES,
    Bfloat16PanelMatMul,
    Int8MatMul,
    as_kind,
)
from nntcli.kernels.packed.schedule import (
    PackPairs,
    Quantize,
    TransposePanels,
    plain_type,
    quantized,
    unpacked,
)
from nntcli.ops.axes import Table
from nntcli.ops.dtypes import BFLOAT16, FLOAT32, INT32, QINT8
from nntcli.ops.formula import PRODUCT, value
from nntcli.ops.map import assign
from nntcli.ops.matmul import MatMul
from nntcli.ops.op import Op
from nntcli.ops.packing import (
    FILTER_BLOCK,
    MATRIX_BLOCK,
    Chunk,
    Depth,
    PackedTensor,
    divide_depth,
    new_panels,
)
from nntcli.ops.tensor import Role, View, new_tensor


class Letters(NamedTuple):
    """What each of b's letters is to the product."""

    taps: str  # summed, slowest first
    run: str  # summed, and consecutive in a
    column: str  # consecutive in the output
    is_forward: bool  # the run goes down the packed matrix, and not across it


def find_letters(op: MatMul, weight: PackedTensor) -> Letters | None:
    """None unless the op multiplies all of a by the packed matrix, or by its transpose."""
    out_letters, a_letters, b_letters = op.letters
    if op.b.tensor is not weight:
        return None
    if weight.dtype is BFLOAT16 and op.a.tensor.dtype not in PAIRED_TYPES:
        return None
    down, across = _matrix_letters(op, weight)
    if not (down and across):
        return None
    is_forward = across in out_letters
    run, column = (down, across) if is_forward else (across, down)
    taps = "".join(letter for letter in b_letters if letter not in (*out_letters, run))
    # A convolution's derivative reads only some taps, flipped. `TransposePanels` can pick those.
    picks_taps = taps and not is_forward
    is_readable = weight.dtype is QINT8 if picks_taps else op.b.is_whole
    if not is_readable or column in a_letters or run in out_letters:
        return None
    has_runs = op.a.strides[a_letters.index(run)] == 1 or _is_quantized(op.a)
    if not has_runs or op.out.strides[out_letters.index(column)] != 1:
        return None
    return Letters(taps, run, column, is_forward)


def _matrix_letters(op: MatMul, weight: PackedTensor) -> tuple[str, str]:
    """The letters of b that go down the packed matrix and across all of it, or else empty ones."""
    row_stride, column_stride = (1, weight.depth.size) if weight.is_table else (weight.columns, 1)
    down = across = ""
    for letter, size, stride in zip(op.letters[2], op.b.shape, op.b.strides, strict=True):
        if size > 1 and (size, stride) == (weight.columns, column_stride):
            across = letter
        elif size > 1 and stride == row_stride:
            down = letter
    return down, across


class ChunkProducts:
    """Makes the ops that replace one product on a packed weight."""

    def __init__(self, op: MatMul, weight: PackedTensor, letters: Letters) -> None:
        out_letters, a_letters, _ = op.letters
        self._op, self._weight, self._letters = op, weight, letters
        self._run_axis = a_letters.index(letters.run)
        self._column_axis = out_letters.index(letters.column)
        self._panel_letters = out_letters, a_letters, letters.taps + letters.run + letters.column
        self._quantized: dict[View, View] = {}  # several chunks may meet the same part of a

    def ops(self) -> Iterator[Op]:
        """The chunks divide either the output's columns, or its sums."""
        op, chunks = replace(self._op, letters=self._panel_letters), self._weight.chunks
        if len(chunks) == 1:
            yield from self._on_chunk(op, chunks[0])
        elif self._columns_of(chunks[0]) != self._columns_of(chunks[1]):
            for chunk in chunks:
                yield from self._on_chunk(self._with_columns(op, self._columns_of(chunk)), chunk)
        else:
            sums = op.out.like(f"{op.out.tensor.name}:sums", Role.WORKSPACE, FLOAT32)
            piece = replace(op, epilogue=assign(sums, PRODUCT))
            for chunk in chunks:
                summed = chunk.rows if self._letters.is_forward else chunk.columns
                a = op.a.slice(self._run_axis, summed)
                yield from self._on_chunk(replace(piece, a=a), chunk)
                piece = replace(piece, epilogue=assign(sums, PRODUCT + sums), bias=None)
            yield op.epilogue_of(sums)

    def _columns_of(self, chunk: Chunk) -> range:
        """The output's columns that the chunk adds to."""
        return chunk.columns if self._letters.is_forward else chunk.rows

    def _with_columns(self, op: MatMul, columns: range) -> MatMul:
        bias, scale = (v.reshape(-1).slice(0, columns) if v else None for v in (op.bias, op.scale))
        epilogue = op.epilogue.with_views(lambda view: view.slice(self._column_axis, columns))
        return replace(op, epilogue=epilogue, bias=bias, scale=scale)

    def _on_chunk(self, op: MatMul, chunk: Chunk) -> Iterator[Op]:
        weight = self._weight
        if self._letters.is_forward and weight.dtype is BFLOAT16:
            yield as_kind(op, Bfloat16PanelMatMul, b=chunk.words, depth=chunk.depth)
        elif self._letters.is_forward:
            yield from self._forward_in_integers(op, chunk)
        elif weight.dtype is QINT8:
            yield from self._derivative_in_integers(op, chunk)
        else:
            name, shape = f"{chunk.words.tensor.name}:plain", (len(chunk.rows), len(chunk.columns))
            matrix = new_tensor(name, shape, Role.WORKSPACE, dtype=plain_type(op, weight))
            yield unpacked(matrix, weight, chunk)
            yield replace(op, b=matrix.transpose(1, 0))

    def _forward_in_integers(self, op: MatMul, chunk: Chunk) -> Iterator[Op]:
        scale = self._weight.scales_of(chunk)
        if scale and op.scale:
            both = scale.like(f"{chunk.words.tensor.name}:scales", Role.WORKSPACE)
            yield assign(both, value(scale) * op.scale.reshape(-1))
            scale = both
        yield from self._in_integers(replace(op, scale=scale or op.scale), chunk.words, chunk.depth)

    def _derivative_in_integers(self, op: MatMul, chunk: Chunk) -> Iterator[Op]:
        taps, longest_block = self._taps(), FILTER_BLOCK if self._letters.taps else MATRIX_BLOCK
        depth = divide_depth(len(taps), len(chunk.columns), QINT8, longest_block)
        name = f"{chunk.words.tensor.name}:transposed"
        panels = new_panels(name, Role.WORKSPACE, QINT8, depth, chunk.depth.run)
        yield TransposePanels(panels, chunk.words, chunk.depth, depth, taps)
        yield from self._in_integers(op, panels, depth, self._weight.scales_of(chunk))

    def _in_integers(
        self, op: MatMul, panels: View, depth: Depth, factors: View | None = None
    ) -> Iterator[Op]:
        """The product on those panels. `factors` multiply a before it is quantized."""
        if _is_quantized(op.a):
            self._quantized[op.a] = op.a
        if op.a not in self._quantized:
            quantize, self._quantized[op.a] = _quantized(op, self._run_axis, depth.block, factors)
            yield quantize
        a, dtype = self._quantized[op.a], self._weight.dtype
        yield as_kind(op, Int8MatMul, a=a, b=panels, depth=depth, b_dtype=dtype)

    def _taps(self) -> Table:
        """The run of the packed matrix that each of the product's taps reads."""
        b, b_letters = self._op.b, self._op.letters[2]
        axes = [b_letters.index(letter) for letter in self._letters.taps]
        steps = ([index * b.strides[axis] for index in range(b.shape[axis])] for axis in axes)
        run_values = self._weight.depth.run * self._weight.columns
        return Table((b.offset + sum(offsets)) // run_values for offsets in product(*steps))


def _is_quantized(a: View) -> bool:
    """Whether it is what `Quantize` wrote, as when a convolution quantizes and pads its images."""
    return a.tensor.dtype is INT32


def _quantized(op: MatMul, axis: int, block: int, factors: View | None) -> tuple[Quantize, View]:
    """The op that quantizes a along that axis, and its result as a view with a's axes.

    Along that axis, the view has the first word of each block.
    """
    a, name = op.a, f"{op.out.tensor.name}:quantized"
    others = [other for other in range(len(a.shape)) if other != axis]
    if image := _image_under(a, axis):
        quantize = quantized(image, block, factors, name)
        pitch, pixel_words = image.strides[0], quantize.out.strides[0]
        strides = {other: a.strides[other] // pitch * pixel_words for other in others}
        offset = (a.offset - image.offset) // pitch * pixel_words
    else:
        others.sort(key=lambda other: -a.strides[other])
        quantize = quantized(a.transpose(*others, axis), block, factors, name)
        strides, offset = dict(zip(others, quantize.out.strides, strict=False)), 0
    blocks, strides[axis] = quantize.out.shape[-2], quantize.out.strides[-2]
    shape = *a.shape[:axis], blocks, *a.shape[axis + 1 :]
    in_order = tuple(stride for _, stride in sorted(strides.items()))
    return quantize, View(quantize.out.tensor, shape, in_order, offset)


def _image_under(a: View, axis: int) -> View | None:
    """If a is overlapping windows with their channels along `axis`: its [pixels, channels].

    Quantizing that instead of a rounds each pixel only once.
    """
    channels = a.shape[axis]
    steps = (a.strides[other] for other, size in enumerate(a.shape) if other != axis and size > 1)
    pitch, (lowest, highest) = gcd(*steps), a.reach
    if pitch < channels:
        return None
    pixels = (highest - lowest) // pitch + 1
    if pixels * channels >= a.size:
        return None
    return View(a.tensor, (pixels, channels), (pitch, 1), lowest)


def with_paired_b(op: MatMul) -> tuple[Op, MatMul]:
    """An op that packs a plain matrix b into bfloat16 panels, and the product that reads those."""
    out_letters, a_letters, b_letters = op.letters
    order = (1, 0) if b_letters[0] in out_letters else (0, 1)
    b = op.b.transpose(*order)
    depth = divide_depth(1, b.shape[0], BFLOAT16, MATRIX_BLOCK)
    panels = new_panels(f"{b.tensor.name}:panels", Role.WORKSPACE, BFLOAT16, depth, b.shape[1])
    letters = out_letters, a_letters, "".join(b_letters[axis] for axis in order)
    on_panels = as_kind(op, Bfloat16PanelMatMul, letters=letters, b=panels, depth=depth)
    return PackPairs(panels, b), on_panels
