"""Rewrites an op that reads a packed weight into ops that read the weight's chunks.

Products read the panels in place, and so do lookups. The derivative of a qint8 product stays in
integers: it transposes each chunk, and multiplies the derivative by the weight's scales before it
is quantized. Every other op gets an unpacked copy.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import gcd, prod
from typing import NamedTuple

from nntcli.kernels.matmul.dot_schedule import (
    PAIRED_TYPES,
    Bfloat16PanelMatMul,
    Int8MatMul,
    as_kind,
)
from nntcli.kernels.packed.schedule import (
    GatherPacked,
    PackPairs,
    TransposePanels,
    Unpack,
    quantized,
)
from nntcli.ops.axes import Table
from nntcli.ops.dtypes import BFLOAT16, FLOAT16, FLOAT32, QINT8, DType
from nntcli.ops.formula import PRODUCT, value
from nntcli.ops.gather import Gather
from nntcli.ops.map import assign
from nntcli.ops.matmul import MatMul
from nntcli.ops.op import Multiplying, Op
from nntcli.ops.packing import (
    FILTER_BLOCK,
    MATRIX_BLOCK,
    Chunk,
    Depth,
    PackedTensor,
    divide_depth,
    new_panels,
    packed_reads,
)
from nntcli.ops.tensor import Role, Tensor, View, new_tensor


def rewrite(op: Op) -> Iterator[Op]:
    (weight, *others) = packed_reads(op)
    if isinstance(op, Gather) and weight.is_table and weight.dtype is not BFLOAT16:
        return _lookups(op, weight)
    if isinstance(op, MatMul) and not op.b.size:  # pixels that a strided filter never touches
        return iter([assign(op.out, 0)])
    if isinstance(op, MatMul) and not others and (use := _find_use(op, weight)):
        return _products(op, weight, use)
    return with_unpacked(op)


def with_unpacked(op: Op) -> Iterator[Op]:
    """Ops that make a plain copy of each packed weight, and then the op on those copies."""
    copies: dict[Tensor, Tensor] = {}
    for weight in packed_reads(op):
        shape, dtype = (weight.depth.size, weight.columns), _plain_type(op, weight)
        matrix = new_tensor(f"{weight.name}:unpacked", shape, Role.WORKSPACE, dtype=dtype)
        for chunk in weight.chunks:
            yield _unpack(matrix.slice(0, chunk.rows).slice(1, chunk.columns), weight, chunk)
        if weight.is_table:
            table = new_tensor(f"{weight.name}:table", shape, Role.WORKSPACE, (1, 0), dtype)
            yield assign(table, matrix)
            matrix = table
        copies[weight] = matrix.tensor
    yield op.with_tensors(copies)


def with_paired_b(op: MatMul) -> tuple[Op, MatMul]:
    """An op that packs a plain matrix b into bfloat16 panels, and the product that reads those."""
    out_letters, a_letters, b_letters = op.letters
    order = (1, 0) if b_letters[0] in out_letters else (0, 1)
    b = op.b.transpose(*order)
    depth = divide_depth(1, b.shape[0], BFLOAT16, MATRIX_BLOCK)
    panels = new_panels(f"{b.tensor.name}:panels", Role.WORKSPACE, BFLOAT16, depth, b.shape[1])
    letters = out_letters, a_letters, "".join(b_letters[axis] for axis in order)
    return PackPairs(panels, b), as_kind(
        op, Bfloat16PanelMatMul, letters=letters, b=panels, depth=depth
    )


def _plain_type(op: Op, weight: PackedTensor) -> DType:
    rounds = isinstance(op, Multiplying) and op.precision is BFLOAT16
    return BFLOAT16 if rounds or weight.dtype is BFLOAT16 else FLOAT32


def _unpack(out: View, weight: PackedTensor, chunk: Chunk) -> Unpack:
    return Unpack(out, chunk.words, _scales(weight, chunk), weight.dtype, chunk.depth)


def _scales(weight: PackedTensor, chunk: Chunk) -> View | None:
    return weight.scales.slice(0, chunk.columns) if weight.scales else None


def _lookups(op: Gather, table: PackedTensor) -> Iterator[Op]:
    for chunk in table.chunks:
        yield GatherPacked(
            op.out,
            chunk.words,
            op.index,
            op.samples,
            first_entry=chunk.columns.start,
            entries=table.columns,
            scales=_scales(table, chunk),
            dtype=table.dtype,
            depth=chunk.depth,
            columns=len(chunk.columns),
        )


class Use(NamedTuple):
    """How a product's letters lie on its b, which is a view of a packed matrix."""

    is_forward: bool  # it sums over the matrix's rows; otherwise over its columns
    run: str  # the summed letter along which a's values are consecutive
    taps: str  # the other summed letters, slowest first
    column: str  # of the output


def _find_use(op: MatMul, weight: PackedTensor) -> Use | None:
    """None if the product is not one of all of a by the matrix, or by its transpose."""
    out_letters, a_letters, b_letters = op.letters
    if op.b.tensor is not weight or op.a.tensor.dtype not in _readable_types(weight):
        return None
    row_stride, column_stride = (1, weight.depth.size) if weight.is_table else (weight.columns, 1)
    of_b = {letter: axis for letter, *axis in zip(b_letters, op.b.shape, op.b.strides, strict=True)}
    long = [letter for letter in b_letters if of_b[letter][0] > 1]
    across = [letter for letter in long if of_b[letter] == [weight.columns, column_stride]]
    down = [letter for letter in long if of_b[letter][1] == row_stride and letter not in across]
    if len(across) != 1 or len(down) != 1:
        return None
    is_forward = across[0] in out_letters
    column, run = (across[0], down[0]) if is_forward else (down[0], across[0])
    taps = "".join(letter for letter in b_letters if letter not in (*out_letters, run))
    picks_taps = taps and not is_forward  # only `TransposePanels` can, in any order
    is_readable = weight.dtype is QINT8 if picks_taps else op.b.is_whole
    if not is_readable or column in a_letters or run in out_letters:
        return None
    if _stride(op.out, out_letters, column) != 1 or _stride(op.a, a_letters, run) != 1:
        return None
    return Use(is_forward, run, taps, column)


def _readable_types(weight: PackedTensor) -> tuple[DType, ...]:
    return PAIRED_TYPES if weight.dtype is BFLOAT16 else (*PAIRED_TYPES, FLOAT16)


def _stride(view: View, letters: str, letter: str) -> int:
    return view.strides[letters.index(letter)]


def _products(op: MatMul, weight: PackedTensor, use: Use) -> Iterator[Op]:
    """One product for each chunk. The chunks divide either the output's columns, or its sums."""
    out_letters, a_letters, _ = op.letters
    divides_sums = len(weight.chunks) > 1 and (
        (weight.chunks[0].columns == weight.chunks[1].columns) == use.is_forward
    )
    whole = op
    if divides_sums:
        sums = op.out.like(f"{op.out.tensor.name}:sums", Role.WORKSPACE, FLOAT32)
        op = replace(op, epilogue=assign(sums, PRODUCT))
    inputs = None
    for number, chunk in enumerate(weight.chunks):
        summed, columns = (chunk.rows, chunk.columns)[:: 1 if use.is_forward else -1]
        piece = op
        if divides_sums:
            piece = replace(op, a=op.a.slice(a_letters.index(use.run), summed))
            if number:
                piece = replace(piece, epilogue=assign(op.out, PRODUCT + op.out), bias=None)
        elif len(weight.chunks) > 1:
            piece = _with_columns(op, out_letters.index(use.column), columns)
        piece = replace(piece, letters=(out_letters, a_letters, use.taps + use.run + use.column))
        if weight.dtype is BFLOAT16 and use.is_forward:
            yield as_kind(piece, Bfloat16PanelMatMul, b=chunk.words, depth=chunk.depth)
        elif use.is_forward:
            if divides_sums or not inputs:
                inputs = _quantized_a(piece, use, chunk.depth, None)
                yield inputs.op
            yield from _forward_in_integers(piece, inputs, weight, chunk)
        elif weight.dtype is QINT8:
            depth = _derivative_depth(op, use, chunk)
            if divides_sums or not inputs:
                inputs = _quantized_a(piece, use, depth, _scales(weight, chunk))
                yield inputs.op
            yield from _derivative_in_integers(
                piece, inputs, weight, chunk, depth, _taps(op, weight, use)
            )
        else:
            shape, dtype = (len(chunk.rows), len(chunk.columns)), _plain_type(op, weight)
            matrix = new_tensor(
                f"{weight.name}:unpacked{number}", shape, Role.WORKSPACE, dtype=dtype
            )
            yield _unpack(matrix, weight, chunk)
            yield replace(piece, b=matrix.transpose(1, 0))
    if divides_sums:
        yield whole.epilogue_of(op.out)


def _with_columns(op: MatMul, axis: int, columns: range) -> MatMul:
    bias, scale = (v.reshape(-1).slice(0, columns) if v else None for v in (op.bias, op.scale))
    epilogue = op.epilogue.with_views(lambda view: view.slice(axis, columns))
    return replace(op, epilogue=epilogue, bias=bias, scale=scale)


class QuantizedA(NamedTuple):
    op: Op  # that writes it
    view: View  # like a, with blocks in the place of the run's values


def _quantized_a(op: MatMul, use: Use, depth: Depth, factors: View | None) -> QuantizedA:
    a, axis = op.a, op.letters[1].index(use.run)
    name, run = f"{op.out.tensor.name}:quantized", a.shape[axis]
    others = [other for other in range(len(a.shape)) if other != axis]
    pitch = gcd(*(a.strides[other] for other in others if a.shape[other] > 1))
    lowest, highest = a.reach
    if pitch >= run and highest - lowest < a.size // run * pitch - pitch:
        # Windows overlap, so each pixel of their image is quantized once, and they move with it.
        pixels = View(a.tensor, ((highest - lowest) // pitch + 1, run), (pitch, 1), lowest)
        quantize = quantized(pixels, depth.block, factors, name)
        words = quantize.out.strides[0]
        strides = [a.strides[other] // pitch * words for other in others]
        offset = (a.offset - lowest) // pitch * words
    else:
        others.sort(key=lambda other: -a.strides[other])
        quantize = quantized(a.transpose(*others, axis), depth.block, factors, name)
        strides, offset = list(quantize.out.strides[:-2]), 0
    by_axis = dict(zip(others, strides, strict=True)) | {axis: quantize.out.strides[-2]}
    shape = *a.shape[:axis], depth.run_blocks, *a.shape[axis + 1 :]
    in_order = tuple(by_axis[number] for number in range(len(shape)))
    return QuantizedA(quantize, View(quantize.out.tensor, shape, in_order, offset))


def _forward_in_integers(
    op: MatMul, a: QuantizedA, weight: PackedTensor, chunk: Chunk
) -> Iterator[Op]:
    scale = _scales(weight, chunk)
    if scale and op.scale:
        both = scale.like(f"{op.out.tensor.name}:scales", Role.WORKSPACE)
        yield assign(both, value(scale) * op.scale.reshape(-1))
        scale = both
    changes = {"depth": chunk.depth, "b_dtype": weight.dtype, "scale": scale or op.scale}
    yield as_kind(op, Int8MatMul, a=a.view, b=chunk.words, **changes)


def _derivative_depth(op: MatMul, use: Use, chunk: Chunk) -> Depth:
    runs = prod(op.b.shape[op.letters[2].index(letter)] for letter in use.taps)
    return divide_depth(runs, len(chunk.columns), QINT8, FILTER_BLOCK if use.taps else MATRIX_BLOCK)


def _derivative_in_integers(
    op: MatMul, a: QuantizedA, weight: PackedTensor, chunk: Chunk, depth: Depth, taps: Table
) -> Iterator[Op]:
    panels = new_panels(f"{weight.name}:transposed", Role.WORKSPACE, QINT8, depth, chunk.depth.run)
    yield TransposePanels(panels, chunk.words, chunk.depth, depth, taps)
    yield as_kind(op, Int8MatMul, a=a.view, b=panels, depth=depth, b_dtype=QINT8)


def _taps(op: MatMul, weight: PackedTensor, use: Use) -> Table:
    """The run of the packed matrix that each of the product's taps reads."""
    axes = [op.letters[2].index(letter) for letter in use.taps]
    steps = ([index * op.b.strides[axis] for index in range(op.b.shape[axis])] for axis in axes)
    run_values = weight.depth.run * weight.columns
    return Table((op.b.offset + sum(offsets)) // run_values for offsets in product(*steps))
