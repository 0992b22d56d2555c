"""A packed weight in a file: the tensors of ops/packing.py, exactly as a run keeps them.

None of them has the weight's name or shape. The file's metadata records those and how the weight
was divided, so reading does not depend on the sizes that `pack` would choose.
"""

import json
from collections.abc import Iterable, Mapping
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nntcli.errors import InputError
from nntcli.ops.dividing import cut, round_up
from nntcli.ops.dtypes import BFLOAT16, INT32, Q4_0, QINT8
from nntcli.ops.packing import (
    PANEL_COLUMNS,
    WORD_BYTES,
    PackedTensor,
    divide_depth,
    matrix_sizes,
    new_packed_tensor,
)
from nntcli.ops.tensor import Role, View, new_tensor
from nntcli.weights.checkpoint import FileType, Write, write_tensor
from nntcli.weights.packing import input_axis, pack_weight, packed_of, unpack_weight
from nntcli.weights.quantized_tensors import check_quantizable, fault_of
from nntcli.weights.tensor_file import StoredTensor
from nntcli.weights.values import BLOCK_VALUES, Array, Block, Values

PACKED_DTYPES = {dtype.name: dtype for dtype in (BFLOAT16, QINT8, Q4_0)}
BAND_VALUES = 2**19  # about the most that reading a wide matrix holds unpacked


def packed_file_type(view: View) -> FileType:
    """Asks for a weight as a run keeps it: packed if it is, and else as a plain tensor."""
    if not isinstance(view.tensor, PackedTensor):
        return FileType(view.tensor.dtype)
    return FileType(view.tensor.dtype, input_axis(view), view)


def views_in_file(view: View) -> list[View]:
    """A packed weight's tensors, in the order that `write_packed` writes them."""
    tensor = packed_of(view)
    chunks = [chunk.words for chunk in tensor.chunks]
    return [each for each in (tensor.scales, *chunks) if each]


def write_packed(write: Write, values: Values, view: View) -> None:
    """Packs the weight a slice at a time, and holds one chunk in memory."""
    name, dtype = view.tensor.name, view.tensor.dtype
    if dtype.is_quantized:
        check_quantizable(name, values, dtype)
    else:
        write_tensor(lambda _: None, name, values, dtype)  # only to refuse NaN and infinity
    wholes = {each.tensor: each for each in packed_of(view).stored}
    for tensor, parts in groupby(pack_weight(view, values), key=lambda each: each[0].tensor):
        array = np.zeros(wholes[tensor].shape, tensor.dtype.numpy)
        for part, contents in parts:
            array[_block_of(part, array.shape)] = contents
        write(array.data)


def _block_of(part: View, shape: tuple[int, ...]) -> Block:
    """Where a part is in its row-major tensor, which has that shape."""
    starts = map(int, np.unravel_index(part.offset, shape))
    return tuple(slice(start, start + size) for start, size in zip(starts, part.shape, strict=True))


def record_text(views: Iterable[View]) -> str:
    entries = {view.tensor.name: _entry_of(view) for view in views}
    return json.dumps(entries, separators=(",", ":"))


def _entry_of(view: View) -> dict[str, Any]:
    tensor = packed_of(view)
    return {
        "type": tensor.dtype.name,
        "shape": view.shape,
        "table": tensor.is_table,
        "block": tensor.depth.block,
        "chunks": [
            {"rows": (rows.start, rows.stop), "columns": (columns.start, columns.stop)}
            for _, _, rows, columns in tensor.chunks
        ],
    }


def parse_record(text: str, path: Path) -> list[View]:
    """The file's packed weights."""
    try:
        return [_parse_entry(name, entry) for name, entry in json.loads(text).items()]
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError):
        cause = "its record of its packed weights is damaged"
        raise InputError(path, cause, "Export it again.") from None


def _parse_entry(name: str, entry: dict[str, Any]) -> View:
    dtype, shape = PACKED_DTYPES[entry["type"]], tuple(entry["shape"])
    is_table, block = entry["table"], entry["block"]
    if not all(type(number) is int and number > 0 for number in (block, *shape)):
        raise ValueError
    if type(is_table) is not bool or not (len(shape) == 2 or (len(shape) == 4 and not is_table)):
        raise ValueError
    runs, run, columns = matrix_sizes(shape, is_table)
    depth = divide_depth(runs, run, dtype, block)
    if dtype is QINT8:  # the only type whose block is a choice
        depth = depth._replace(block=round_up(block, WORD_BYTES))
    if depth.block != block:
        raise ValueError

    row_spans = [_parse_span(*chunk["rows"]) for chunk in entry["chunks"]]
    column_spans = [_parse_span(*chunk["columns"]) for chunk in entry["chunks"]]
    if set(row_spans) == {range(depth.size)}:
        is_covered = _divide(column_spans, columns, PANEL_COLUMNS)
    else:
        is_matrix = len(shape) == 2 and not is_table
        has_all_columns = set(column_spans) == {range(columns)}
        is_covered = is_matrix and has_all_columns and _divide(row_spans, depth.size, block)
    if not is_covered:
        raise ValueError
    parts = list(zip(row_spans, column_spans, strict=True))
    tensor = new_packed_tensor(name, dtype, is_table, depth, parts)
    return new_tensor(name, shape, Role.WEIGHT)._replace(tensor=tensor)


def _parse_span(start: int, stop: int) -> range:
    if start >= stop:
        raise ValueError
    return range(start, stop)


def _divide(spans: list[range], length: int, multiple: int) -> bool:
    """Whether the spans cover that length in order, and each starts at a multiple."""
    are_joined = all(a.stop == b.start and b.start % multiple == 0 for a, b in pairwise(spans))
    return are_joined and (spans[0].start, spans[-1].stop) == (0, length)


def with_packed(
    tensors: Mapping[str, StoredTensor | InputError], views: Iterable[View], path: Path
) -> dict[str, StoredTensor | InputError]:
    """Joins the tensors of each packed weight into one."""
    joined = dict(tensors)
    for view in views:
        joined[view.tensor.name] = _take_packed(joined, view, path)
    for name, stored in joined.items():
        if isinstance(stored, StoredTensor) and stored.dtype is INT32:
            cause = f"it is damaged: '{name}' holds words, but is not part of a packed weight"
            raise InputError(path, cause, "Export it again.")
    return joined


def _take_packed(
    tensors: dict[str, StoredTensor | InputError], view: View, path: Path
) -> StoredTensor:
    """Removes the weight's own tensors from `tensors`."""
    name, dtype = view.tensor.name, view.tensor.dtype

    def damaged(fault: str) -> InputError:
        cause = f"it is damaged: '{name}' is packed as {dtype}, but {fault}"
        return InputError(path, cause, "Export it again.")

    if name in tensors:
        raise damaged("a tensor has that name too")
    parts = {}
    for part in views_in_file(view):
        found = tensors.pop(part.tensor.name, None)
        if fault := fault_of(part.tensor.name, found, (part.tensor.dtype, part.shape)):
            raise damaged(fault)
        assert isinstance(found, StoredTensor)
        parts[part.tensor.name] = found
    first = next(iter(parts.values()))
    return first._replace(dtype=dtype, shape=view.shape, packed=PackedReader(view, parts))


class PackedReader:
    """Gives a packed weight's numbers. To be quick, its blocks must be read in order.

    A row of a matrix is spread over all panels, and shares its words with other rows. So a band of
    rows is unpacked at a time.
    """

    def __init__(self, view: View, parts: Mapping[str, StoredTensor]) -> None:
        self._view, self._parts = view, parts
        self._band: Array = np.empty(0)
        self._rows = range(0)  # of the band

    def read(self, block: Block) -> Array:
        rows, columns = (*block, slice(0, self._view.shape[1]))[:2]
        # A row of a table or of filters lies in one panel, so it needs no band.
        if input_axis(self._view) or rows.stop - rows.start >= self._band_height:
            return self._unpack(block)
        if rows.start not in self._rows or rows.stop > self._rows.stop:
            self._unpack_band(rows)
        numbers = self._band[rows.start - self._rows.start : rows.stop - self._rows.start, columns]
        if (rows.stop, columns.stop) == self._view.shape:
            self._free_band()
        return numbers

    def read_columns(self, rows: range, columns: range) -> Array:
        return self._unpack((slice(rows.start, rows.stop), slice(columns.start, columns.stop)))

    @property
    def _band_height(self) -> int:
        """A power of two, as the number of rows that share a word or a block of q4_0 is."""
        most = min(max(BAND_VALUES // self._view.shape[1], 1), Q4_0.block_values)
        return 1 << (most.bit_length() - 1)

    def _unpack_band(self, needed: slice) -> None:
        self._free_band()  # so that two are never held at once
        height, width = self._view.shape
        rows = range(needed.start, min(round_up(needed.stop, self._band_height), height))
        band = np.empty((len(rows), width), np.float32)
        for part in cut(width, BLOCK_VALUES // Q4_0.block_values):
            band[:, part.start : part.stop] = self.read_columns(rows, part)
        self._band, self._rows = band, rows

    def _free_band(self) -> None:
        self._band, self._rows = np.empty(0), range(0)

    def _unpack(self, block: Block) -> Array:
        return unpack_weight(self._view, block, self._read_part)

    def _read_part(self, part: View) -> NDArray[Any]:
        stored = self._parts[part.tensor.name]
        block = _block_of(part, stored.shape)
        if part.is_row_major:
            return stored.read(block)
        return stored.read_columns(*(range(each.start, each.stop) for each in block))
