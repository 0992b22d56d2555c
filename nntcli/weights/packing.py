"""Converts between a weight's numbers and the stored tensors of ops/packing.py, in small slices."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nntcli.ops.dividing import ceil_div, cut, even_share, round_up
from nntcli.ops.dtypes import BFLOAT16, Q4_0, QINT8
from nntcli.ops.packing import (
    PANEL_COLUMNS,
    Q4_0_VALUE_WORDS,
    Q4_0_WORDS,
    WORD_BYTES,
    PackedTensor,
)
from nntcli.ops.tensor import FILTER_LAYOUT, View
from nntcli.weights.quantizing import (
    Quantized,
    dequantize,
    join_nibbles,
    padded,
    qint8_scales,
    quantize_q4_0,
    quantize_qint8,
    split_nibbles,
)
from nntcli.weights.values import Array, Block, Values

Words = NDArray[np.int32]
"""[panels, words in a panel]"""

SLICE_VALUES = 2**17


def input_axis(view: View) -> int:
    """The `axis` of quantizing.py, for a weight's own view."""
    is_table = isinstance(view.tensor, PackedTensor) and view.tensor.is_table
    return int(len(view.shape) == 4 or is_table)


def largest_slice(view: View) -> int:
    """The most values that `pack_weight` reads at once. It takes filters and tables by panels."""
    panel = PANEL_COLUMNS * prod(view.shape[1:]) if input_axis(view) else 0
    return min(max(SLICE_VALUES, panel), view.size)


def pack_weight(view: View, values: Values) -> Iterator[tuple[View, NDArray[Any]]]:
    """Yields parts of the weight's stored tensors and their contents, one tensor after another."""
    tensor, axis = packed_of(view), input_axis(view)
    if tensor.scales:
        scales = qint8_scales(values, axis, SLICE_VALUES)
        yield tensor.scales, scales.ravel()
    for spans in _slices(view):
        numbers = values.read_part(*spans)
        if tensor.dtype is BFLOAT16:
            matrix = _as_matrix(BFLOAT16.encode(numbers), axis)
            words = _join(padded(matrix.reshape(1, -1, matrix.shape[2]), 1, tensor.depth.block))
        elif tensor.dtype is QINT8:
            own_scales = scales.take(spans[1 - axis], 1 - axis)
            matrix = _as_matrix(quantize_qint8(numbers, own_scales).integers, axis)
            words = _join(padded(matrix, 1, tensor.depth.block if axis else WORD_BYTES))
        else:
            words = _join_q4_0(*(_as_matrix(part, axis) for part in quantize_q4_0(numbers, axis)))
        panels, word_span = _words_of(view, spans)
        words = padded(words, 1, len(word_span))  # the last block of a matrix may be partial
        for part, place in _stored_parts(tensor, panels, word_span):
            yield part, words[place]


def unpack_weight(view: View, block: Block, read: Callable[[View], NDArray[Any]]) -> Array:
    """A block of the weight, as float32. `read` gives the contents of a part of a stored tensor."""
    tensor, axis = packed_of(view), input_axis(view)
    block = (*block, *(slice(0, size) for size in view.shape[len(block) : 2]))
    spans = [
        range(part.start - part.start % multiple, min(round_up(part.stop, multiple), size))
        for part, multiple, size in zip(block, _multiples(view), view.shape, strict=False)
    ]
    panels, word_span = _words_of(view, spans)
    words = np.empty((len(panels), len(word_span)), np.int32)
    for part, place in _stored_parts(tensor, panels, word_span):
        words[place] = read(part)

    shape = (*map(len, spans), *view.shape[2:])
    if tensor.dtype is BFLOAT16:
        matrix = _split(words, np.uint16)[: prod(shape) // shape[1 - axis]]
        numbers: Array = BFLOAT16.decode(_from_matrix(matrix, shape, axis))
    elif tensor.scales:
        scales = read(tensor.scales.slice(0, spans[1 - axis]))
        matrix = _split(words, np.int8) * padded(scales, 0, PANEL_COLUMNS)
        numbers = _from_matrix(matrix, shape, axis)
    else:
        numbers = _from_matrix(dequantize(_split_q4_0(words), Q4_0, axis=0), shape, axis)
    within = (
        slice(part.start - span.start, part.stop - span.start)
        for part, span in zip(block, spans, strict=False)
    )
    return numbers[(*within, *block[2:])]


def packed_of(view: View) -> PackedTensor:
    assert isinstance(view.tensor, PackedTensor)
    return view.tensor


# A slice is given by its spans of the weight's first two axes. It fills whole words and panels.


def _multiples(view: View) -> tuple[int, int]:
    """Where a slice may start. Only a matrix is cut along its inputs."""
    if input_axis(view):
        return PANEL_COLUMNS, view.shape[1]
    tensor = packed_of(view)
    return WORD_BYTES if tensor.dtype is QINT8 else tensor.depth.block, PANEL_COLUMNS


def _slices(view: View) -> Iterator[tuple[range, range]]:
    """Those of one chunk after another. Each is as wide as it can be, so that reads are long."""
    row_multiple, column_multiple = _multiples(view)
    for chunk in packed_of(view).chunks:
        if input_axis(view):
            rows, columns = chunk.columns, range(view.shape[1])
            width = len(columns)
        else:
            rows, columns = chunk.rows, chunk.columns
            most = SLICE_VALUES // row_multiple
            width = min(len(columns), even_share(len(columns), most, column_multiple))
        group_values = row_multiple * width * prod(view.shape[2:])
        height = max(SLICE_VALUES // group_values, 1) * row_multiple
        yield from product(_parts_of(rows, height), _parts_of(columns, width))


def _parts_of(span: range, size: int) -> list[range]:
    return [span[part.start : part.stop] for part in cut(len(span), size)]


def _words_of(view: View, spans: Sequence[range]) -> tuple[range, range]:
    """Like `_panels_and_words`, for a slice."""
    tensor, axis = packed_of(view), input_axis(view)
    rows = range(tensor.depth.size) if axis else spans[0]
    return _panels_and_words(tensor, rows, spans[1 - axis])


def _panels_and_words(tensor: PackedTensor, rows: range, columns: range) -> tuple[range, range]:
    """Where a part of the matrix would be if the matrix were a single chunk."""
    depth = tensor.depth
    padded_end = depth.blocks * depth.block if rows.stop == depth.size else rows.stop
    start, end = (tensor.dtype.bytes_of(row) * PANEL_COLUMNS for row in (rows.start, padded_end))
    return (
        range(columns.start // PANEL_COLUMNS, ceil_div(columns.stop, PANEL_COLUMNS)),
        range(start // WORD_BYTES, end // WORD_BYTES),
    )


def _stored_parts(tensor: PackedTensor, *spans: range) -> Iterator[tuple[View, Block]]:
    """Each chunk's share of those panels and words, and where among them that share is."""
    for chunk in tensor.chunks:
        part, place = chunk.words, []
        held = _panels_and_words(tensor, chunk.rows, chunk.columns)
        for axis, (own, wanted) in enumerate(zip(held, spans, strict=True)):
            start, stop = max(own.start, wanted.start), min(own.stop, wanted.stop)
            if start >= stop:
                break
            part = part.slice(axis, range(start - own.start, stop - own.start))
            place.append(slice(start - wanted.start, stop - wanted.start))
        else:
            yield part, tuple(place)


def _as_matrix(array: NDArray[Any], axis: int) -> NDArray[Any]:
    """From the shape in a file to [runs, run, columns]."""
    if array.ndim == 2:
        return (array.T if axis else array)[None]
    return array.transpose(FILTER_LAYOUT).reshape(-1, array.shape[1], array.shape[0])


def _from_matrix(matrix: NDArray[Any], shape: tuple[int, ...], axis: int) -> NDArray[Any]:
    """From [depth, columns], with its padding, to that shape in a file."""
    runs = matrix.reshape(*shape[2:], -1, matrix.shape[1])[..., : shape[axis], : shape[1 - axis]]
    return np.moveaxis(runs, (-2, -1), (axis, 1 - axis))


def _join(matrix: NDArray[Any]) -> Words:
    """Joins neighbouring rows of [..., columns] into words, and lays those out in panels."""
    rows = padded(matrix.reshape(-1, matrix.shape[-1]), 1, PANEL_COLUMNS)
    count = WORD_BYTES // rows.itemsize
    lines = np.empty((len(rows) // count, rows.shape[1], count), rows.dtype)
    for n in range(count):  # several times as fast as transposing so short an axis
        lines[:, :, n] = rows[n::count]
    panels = lines.view(np.int32).reshape(len(lines), -1, PANEL_COLUMNS).swapaxes(0, 1)
    return panels.reshape(len(panels), -1)


def _split(words: Words, dtype: type[np.integer]) -> NDArray[Any]:
    """Undoes `_join`, giving [depth, columns]."""
    panels, lines = len(words), words.shape[1] // PANEL_COLUMNS
    values = words.view(dtype).reshape(panels, lines, PANEL_COLUMNS, -1)
    return values.transpose(1, 3, 0, 2).reshape(-1, panels * PANEL_COLUMNS)


def _join_q4_0(integers: NDArray[np.int8], scales: Array) -> Words:
    columns = integers.shape[2]
    halves = padded(integers, 1, Q4_0.block_values).reshape(-1, 2, 4, columns)
    lines = _join(join_nibbles(halves[:, 0], halves[:, 1]))
    scales = padded(scales.reshape(-1, columns), 1, PANEL_COLUMNS)
    scale_words = np.ascontiguousarray(scales).view(np.int32).reshape(len(scales), len(lines), -1)
    blocks = lines.reshape(len(lines), -1, Q4_0_VALUE_WORDS), scale_words.swapaxes(0, 1)
    return np.concatenate(blocks, axis=2).reshape(len(lines), -1)


def _split_q4_0(words: Words) -> Quantized:
    panels, columns = len(words), len(words) * PANEL_COLUMNS
    blocks = words.reshape(panels, -1, Q4_0_WORDS)
    lines, scale_words = np.split(blocks, [Q4_0_VALUE_WORDS], axis=2)
    pairs = _split(lines.reshape(panels, -1), np.int8).reshape(-1, 4, columns)
    integers = split_nibbles(pairs)
    scales = scale_words.view(np.float16).swapaxes(0, 1)
    return Quantized(integers.reshape(-1, columns), scales.reshape(-1, columns))
