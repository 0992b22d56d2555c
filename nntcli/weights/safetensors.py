"""The native format, safetensors: a JSON header with names, types and shapes, then the values.

The safetensors library holds a whole file in memory while it saves. This module streams.
"""

import json
import os
from math import prod
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from nntcli.errors import InputError
from nntcli.ops.dtypes import BFLOAT16, FLOAT16, FLOAT32, Q4_0, QINT8, DType
from nntcli.weights.checkpoint import Checkpoint, FileType, Progress, Write, write_tensor
from nntcli.weights.tensor_file import StoredTensor, TensorFile
from nntcli.weights.values import float_type

FORMAT_VERSION = 4
STATE_PREFIX = "optimizer:"
DTYPES = {"F32": FLOAT32, "F16": FLOAT16, "BF16": BFLOAT16}
INTEGER_DTYPES = {"I8": QINT8, "U8": Q4_0}  # as bytes; see quantized_tensors.py
QUANTIZED_KEY = "quantized"
LENGTH_BYTES = 8  # the header's length comes first

# The metadata of a file that takes some of its weights from a base.
BASE_FILE_KEY = "base_file"  # the base's path, from this file's folder
BASE_CRC_KEY = "base_crc32"  # of the base's bytes
BASE_WEIGHTS_KEY = "base_weights"  # JSON: the names of the weights that the base supplies

MALFORMED = (ValueError, TypeError, KeyError, AttributeError, RecursionError)
"""What parsing raises when JSON is not valid, or has another structure than expected."""

Entries = dict[str, tuple[DType, tuple[int, ...]]]


class Header(NamedTuple):
    metadata: dict[str, str]
    progress: Progress
    tensors: dict[str, StoredTensor | InputError]
    """A tensor that cannot be read has the error that says why, to be raised if it is needed."""


def write_safetensors(
    write: Write, checkpoint: Checkpoint, progress: Progress, **notes: str
) -> None:
    tensors = dict(checkpoint.weights)
    tensors |= {STATE_PREFIX + name: values for name, values in checkpoint.state.items()}
    types = {name: FileType(float_type(values.dtype)) for name, values in tensors.items()}
    types |= checkpoint.file_types
    record = {
        name: (types[name], values.shape)
        for name, values in tensors.items()
        if types[name].dtype.is_quantized
    }
    if record:
        from nntcli.weights import quantized_tensors as quantized

        notes[QUANTIZED_KEY] = quantized.record_text(record)
    metadata = {
        "nntcli_format": _lowest_version(progress, notes),
        "optimizer": checkpoint.optimizer,
        **progress._asdict(),
    }
    if checkpoint.preparation:
        metadata["preparation"] = checkpoint.preparation
    metadata |= checkpoint.notes | notes

    entries: Entries = {}
    for name, values in tensors.items():
        if name in record:
            scales_name = name + quantized.SCALES_SUFFIX
            entries[name], entries[scales_name] = quantized.parts_of(*record[name])
        else:
            entries[name] = types[name].dtype, values.shape
    _write_header(write, metadata, entries)
    for name, values in tensors.items():
        if name in record:
            scales = quantized.write_integers(write, name, values, types[name])
            write(scales.tobytes())
        else:
            write_tensor(write, name.removeprefix(STATE_PREFIX), values, types[name].dtype)


def _write_header(write: Write, metadata: dict[str, Any], entries: Entries) -> None:
    header: dict[str, Any] = {"__metadata__": {key: str(value) for key, value in metadata.items()}}
    codes = {dtype: code for code, dtype in (DTYPES | INTEGER_DTYPES).items()}
    offset = 0
    for name, (dtype, shape) in entries.items():
        end = offset + _bytes_of(dtype, shape)
        header[name] = {"dtype": codes[dtype], "shape": shape, "data_offsets": (offset, end)}
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    write(len(text).to_bytes(LENGTH_BYTES, "little") + text)


def _bytes_of(dtype: DType, shape: tuple[int, ...]) -> int:
    """A tensor of quantized integers has the shape of its bytes."""
    return prod(shape) if dtype.is_quantized else dtype.bytes_of(prod(shape))


def _lowest_version(progress: Progress, notes: dict[str, str]) -> int:
    """The oldest format that can hold the save, so that as many releases as possible open it."""
    if QUANTIZED_KEY in notes:  # only an export, which has no base
        return 4
    if BASE_FILE_KEY in notes:
        return 3
    return 2 if progress.samples else 1


def may_have_base(file: TensorFile) -> bool:
    """Looks only at the version, which is written first, since a header can be very long."""
    return b'"nntcli_format":"3"' in file.read(LENGTH_BYTES, 64)


def read_header(file: TensorFile) -> Header:
    return _with_scales(_read_entries(file), file.path)


def _with_scales(header: Header, path: Path) -> Header:
    stored = (each for each in header.tensors.values() if isinstance(each, StoredTensor))
    text = header.metadata.get(QUANTIZED_KEY, "") if "nntcli_format" in header.metadata else ""
    if not (text or any(each.dtype.is_quantized for each in stored)):
        return header
    from nntcli.weights.quantized_tensors import parse_record, with_scales

    return header._replace(tensors=with_scales(header.tensors, parse_record(text, path), path))


def _read_entries(file: TensorFile) -> Header:
    try:
        return _parse_header(file)
    except MALFORMED:
        cause = "this is not a whole safetensors file"
        hint = "Copy it again. If it is NNTrainer's, end its name in .bin."
        raise InputError(file.path, cause, hint) from None


def _parse_header(file: TensorFile) -> Header:
    length = int.from_bytes(file.read(0, LENGTH_BYTES), "little")
    data_start = LENGTH_BYTES + length
    # Class names can make a header of any length. Checking its first character keeps a large
    # file of another format from being read into memory.
    if data_start > file.size or not file.read(LENGTH_BYTES, 64).lstrip().startswith(b"{"):
        raise ValueError
    entries = json.loads(file.read(LENGTH_BYTES, length))
    metadata = entries.pop("__metadata__", None) or {}
    if not all(isinstance(value, str) for value in metadata.values()):
        raise TypeError
    if (version := int(metadata.get("nntcli_format", 1))) > FORMAT_VERSION:
        cause = f"it has format {version}, and this nntcli reads up to {FORMAT_VERSION}"
        raise InputError(file.path, cause, "Upgrade nntcli.")
    defaults = Progress._field_defaults.items()
    progress = Progress(*(type(default)(metadata.get(key, default)) for key, default in defaults))
    tensors = {name: _parse_entry(file, data_start, name, entry) for name, entry in entries.items()}
    return Header(metadata, progress, tensors)


def _parse_entry(
    file: TensorFile, data_start: int, name: str, entry: dict[str, Any]
) -> StoredTensor | InputError:
    code, shape, (start, end) = str(entry["dtype"]), tuple(entry["shape"]), entry["data_offsets"]
    if not all(type(number) is int for number in (*shape, start, end)):
        raise TypeError
    if not 0 <= start <= end <= file.size - data_start:
        raise ValueError
    if not (dtype := DTYPES.get(code) or INTEGER_DTYPES.get(code)):
        cause = f"'{name}' is stored as {code}, a type that nntcli does not read"
        return InputError(file.path, cause, f"Save the weights as one of {', '.join(DTYPES)}.")
    if end - start != _bytes_of(dtype, shape):
        cause = f"it is damaged: '{name}' has {end - start:,} bytes for {code} {shape}"
        return InputError(file.path, cause, "Copy the file again.")
    return StoredTensor(file, data_start + start, dtype, shape)


def read_shards(index: Path) -> tuple[list[TensorFile], Header]:
    """Opens the shards that an index lists, and joins their headers.

    The shards are in the order of their names, and the metadata is that of the first.
    """
    weight_map = read_weight_map(index)
    shards = {name: _open_shard(index, name) for name in sorted(set(weight_map.values()))}
    headers = {name: _read_entries(file) for name, file in shards.items()}
    tensors = {}
    for name, shard in weight_map.items():
        if name not in headers[shard].tensors:
            cause = f"it says that '{name}' is in {shard}, which has no such tensor"
            raise InputError(index, cause, "Copy the index and all its shards again.")
        tensors[name] = headers[shard].tensors[name]
    first = next(iter(headers.values()))
    return list(shards.values()), _with_scales(first._replace(tensors=tensors), index)


def read_weight_map(index: Path) -> dict[str, str]:
    file = TensorFile(index)
    try:
        weight_map: dict[str, str] = json.loads(file.read(0, file.size))["weight_map"]
        if weight_map and all(isinstance(shard, str) for shard in weight_map.values()):
            return weight_map
    except json.JSONDecodeError as error:
        cause = f"this is not valid JSON: {error.msg}"
        raise InputError(f"{index}:{error.lineno}", cause, "Copy the file again.") from None
    except MALFORMED:
        pass
    cause = "this is not an index of shards: it has no 'weight_map' from tensor names to files"
    raise InputError(index, cause, "Name model.safetensors.index.json, or its folder.")


def _open_shard(index: Path, name: str) -> TensorFile:
    # Only the name is checked. A shard may be a link, as all files in Hugging Face's cache are.
    relative = PurePosixPath(name)
    if relative.is_absolute() or ".." in relative.parts or not name.isprintable():
        cause = f"the shard {name!r} is not a file name inside the index's folder"
        raise InputError(index, cause, "Put the shards beside the index, and name them so.")
    path = index.parent / relative
    if not os.path.isfile(path):  # noqa: PTH113 - unlike pathlib, it accepts a name of any length
        raise InputError(index, f"its shard {name} is missing", f"Copy it to {path}.")
    return TensorFile(path)
