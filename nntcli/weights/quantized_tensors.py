"""A quantized weight in a file: its integers under its own name, and its scales as NAME:scales.

Q4_0's integers are stored two in a byte, so the tensor does not have the weight's shape. The
file's metadata therefore records each quantized weight's type, shape and axis of inputs.
"""

import json
from collections.abc import Iterator, Mapping
from math import prod
from pathlib import Path

import numpy as np

from nntcli.errors import InputError
from nntcli.ops.dividing import ceil_div, cut, round_up
from nntcli.ops.dtypes import FLOAT16, FLOAT32, Q4_0, QINT8, DType
from nntcli.weights.checkpoint import FileType, Write
from nntcli.weights.quantizing import (
    Quantized,
    qint8_scales,
    quantize_q4_0,
    quantize_qint8,
    scales_shape,
    to_nibbles,
)
from nntcli.weights.tensor_file import StoredTensor
from nntcli.weights.values import BLOCK_VALUES, Array, Values, blocks_of, unfit_values

SCALES_SUFFIX = ":scales"
SCALE_DTYPES = {QINT8: FLOAT32, Q4_0: FLOAT16}

Shape = tuple[int, ...]
Record = dict[str, tuple[FileType, Shape]]
"""Of a file's quantized weights, by name."""


def record_text(record: Record) -> str:
    entries = {
        name: {"type": kind.dtype.name, "axis": kind.axis, "shape": shape}
        for name, (kind, shape) in record.items()
    }
    return json.dumps(entries, separators=(",", ":"))


def parse_record(text: str, path: Path) -> Record:
    dtypes, record = {dtype.name: dtype for dtype in SCALE_DTYPES}, {}
    try:
        for name, entry in json.loads(text or "{}").items():
            axis, shape = entry["axis"], tuple(entry["shape"])
            are_whole = all(type(number) is int for number in (axis, *shape))
            if not (are_whole and axis in (0, 1) and len(shape) >= 2 and min(shape) > 0):
                raise ValueError
            record[name] = FileType(dtypes[entry["type"]], axis), shape
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        cause = "its record of its quantized weights is damaged"
        raise InputError(path, cause, "Export it again.") from None
    return record


def parts_of(kind: FileType, shape: Shape) -> list[tuple[DType, Shape]]:
    """The types and shapes of the two tensors in a file: the integers, and the scales."""
    integers = (ceil_div(prod(shape), 2),) if kind.dtype is Q4_0 else shape
    scales = scales_shape(shape, kind.dtype, kind.axis)
    return [(kind.dtype, integers), (SCALE_DTYPES[kind.dtype], scales)]


def check_quantizable(name: str, values: Values, dtype: DType) -> None:
    for block in blocks_of(values.shape):
        if unfit := unfit_values(values.read(block), dtype):
            raise InputError("", f"'{name}' holds {unfit}", "Give its layer `weight_dtype: FP32`.")


def write_integers(write: Write, name: str, values: Values, kind: FileType) -> Array:
    """Quantizes the weight a slice at a time. Returns its scales."""
    check_quantizable(name, values, kind.dtype)
    if kind.dtype is QINT8:
        scales = qint8_scales(values, kind.axis)
        each_value = np.broadcast_to(scales, values.shape)
        for block in blocks_of(values.shape):
            write(quantize_qint8(values.read(block), each_value[block]).integers.tobytes())
        return scales
    parts = []
    for integers, scales in _q4_0_slices(values, kind.axis):
        write(to_nibbles(integers).data)
        parts.append(scales)
    return np.concatenate(parts)


def _q4_0_slices(values: Values, axis: int) -> Iterator[Quantized]:
    """Each has whole blocks, and whole bytes of integers."""
    rows = round_up(ceil_div(BLOCK_VALUES, prod(values.shape[1:])), Q4_0.block_values)
    for part in cut(values.shape[0], rows):
        yield quantize_q4_0(values.read((slice(part.start, part.stop),)), axis)


def with_scales(
    tensors: Mapping[str, StoredTensor | InputError], record: Record, path: Path
) -> dict[str, StoredTensor | InputError]:
    """Joins the two tensors of each quantized weight into one."""
    joined = dict(tensors)
    for name, (kind, shape) in record.items():
        names = name, name + SCALES_SUFFIX
        found = [joined.pop(each, None) for each in names]
        if faults := list(filter(None, map(fault_of, names, found, parts_of(kind, shape)))):
            cause = f"it is damaged: '{name}' is {kind.dtype}, but {faults[0]}"
            joined[name] = InputError(path, cause, "Export it again.")
        else:
            integers, scales = found
            assert isinstance(integers, StoredTensor)
            assert isinstance(scales, StoredTensor)
            joined[name] = integers._replace(shape=shape, scales=scales, axis=kind.axis)
    for name, stored in joined.items():
        if isinstance(stored, StoredTensor) and stored.dtype in SCALE_DTYPES and stored.is_plain:
            cause = f"'{name}' holds integers, but the metadata does not say how they are quantized"
            hint = "Use the floating-point weights. nntcli reads only its own quantized files."
            joined[name] = InputError(path, cause, hint)
    return joined


def fault_of(
    name: str, found: StoredTensor | InputError | None, needed: tuple[DType, Shape]
) -> str:
    """For an error message, how a tensor differs from the type and shape that it should have."""
    if found is None:
        return f"the tensor '{name}' is missing"
    if isinstance(found, InputError):
        return found.cause.removeprefix("it is damaged: ")
    if (found.dtype, found.shape) != needed:
        return f"the tensor '{name}' is {found.dtype} {found.shape}, not {needed[0]} {needed[1]}"
    return ""
