"""The native format, safetensors: a JSON header with names, types and shapes, then the values.

The safetensors library holds a whole file in memory while it saves. This module streams.
"""

import json
import os
import re
from math import prod
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple
from zlib import adler32

from nntcli.errors import InputError
from nntcli.ops.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, Q4_0, QINT8, DType
from nntcli.weights.checkpoint import Checkpoint, FileType, Progress, Write, write_tensor
from nntcli.weights.tensor_file import CHECKSUM_CHUNK_BYTES, StoredTensor, TensorFile
from nntcli.weights.values import Values, float_type

FORMAT_VERSION = 5
STATE_PREFIX = "optimizer:"
DTYPES = {"F32": FLOAT32, "F16": FLOAT16, "BF16": BFLOAT16}
INTEGER_DTYPES = {"I8": QINT8, "U8": Q4_0}  # as bytes; see quantized_tensors.py
WORD_DTYPES = {"I32": INT32}  # see packed_tensors.py
QUANTIZED_KEY = "quantized"
PACKED_KEY = "packed"
LENGTH_BYTES = 8  # the header's length comes first

CHECKSUM_KEY = "adler32"  # of all the file's bytes but its own digits
CHECKSUM_VERSION = 5  # the first format that has one
NUMBER_DIGITS = 20  # of a number that is filled in after the header is laid out; any uint64 fits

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


class Item(NamedTuple):
    """A weight or a tensor of the optimizer. A quantized or packed one takes several entries."""

    name: str
    values: Values
    kind: FileType


def write_safetensors(
    write: Write, checkpoint: Checkpoint, progress: Progress, **notes: str
) -> None:
    write(header_of(checkpoint, progress, False, **notes))
    for item in _items_of(checkpoint, is_aligned=False):
        _write_item(write, item)


def write_with_checksum(file: IO[bytes], checkpoint: Checkpoint, progress: Progress) -> None:
    """Writes format 5 into an empty file."""
    header = header_of(checkpoint, progress, with_checksum=True)
    digits = _checksum_digits(header)
    assert digits
    checksum = adler32(header[: digits.start] + header[digits.stop :])

    def write_and_sum(content: Any) -> None:
        nonlocal checksum
        checksum = adler32(content, checksum)
        file.write(content)

    file.write(header)
    for item in _items_of(checkpoint, is_aligned=True):
        _write_item(write_and_sum, item)
    file.seek(digits.start)
    file.write(b"%0*d" % (NUMBER_DIGITS, checksum))


def header_of(
    checkpoint: Checkpoint, progress: Progress, with_checksum: bool = False, **notes: str
) -> bytes:
    """The bytes before the first tensor, with zeros as the checksum. It reads no values.

    `notes` are further metadata, and replace keys of the same name.
    """
    items = _items_of(checkpoint, is_aligned=with_checksum)
    notes |= _records_of(items)
    # Only format 5 has packed weights, and it could not align the scales of other quantized ones.
    assert (QUANTIZED_KEY if with_checksum else PACKED_KEY) not in notes
    metadata: dict[str, Any] = {"nntcli_format": _lowest_version(progress, notes)}
    if with_checksum:
        metadata = {"nntcli_format": CHECKSUM_VERSION, CHECKSUM_KEY: "0" * NUMBER_DIGITS}
    metadata |= {"optimizer": checkpoint.optimizer, **progress._asdict()}
    if checkpoint.preparation:
        metadata["preparation"] = checkpoint.preparation
    metadata |= checkpoint.notes | notes
    entries: Entries = {}
    for item in items:
        entries |= _entries_of(item)
    return _encode_header(metadata, entries)


def _items_of(checkpoint: Checkpoint, is_aligned: bool) -> list[Item]:
    """In the order of the file. It may have no gaps, so narrow types come last to align all."""
    tensors = dict(checkpoint.weights)
    tensors |= {STATE_PREFIX + name: values for name, values in checkpoint.state.items()}
    items = [
        Item(name, values, checkpoint.file_types.get(name, FileType(float_type(values.dtype))))
        for name, values in tensors.items()
    ]
    if is_aligned:
        items.sort(key=lambda item: -(INT32 if item.kind.packed else item.kind.dtype).block_bytes)
    return items


def _records_of(items: list[Item]) -> dict[str, str]:
    """The metadata that describes quantized and packed weights."""
    records = {}
    quantized = {
        name: (kind, values.shape)
        for name, values, kind in items
        if kind.dtype.is_quantized and not kind.packed
    }
    if quantized:
        from nntcli.weights import quantized_tensors

        records[QUANTIZED_KEY] = quantized_tensors.record_text(quantized)
    if packed := [item.kind.packed for item in items if item.kind.packed]:
        from nntcli.weights import packed_tensors

        records[PACKED_KEY] = packed_tensors.record_text(packed)
    return records


def _entries_of(item: Item) -> Entries:
    name, values, kind = item
    if kind.packed:
        from nntcli.weights.packed_tensors import views_in_file

        views = views_in_file(kind.packed)
        return {view.tensor.name: (view.tensor.dtype, view.shape) for view in views}
    if kind.dtype.is_quantized:
        from nntcli.weights.quantized_tensors import SCALES_SUFFIX, parts_of

        return dict(zip((name, name + SCALES_SUFFIX), parts_of(kind, values.shape), strict=True))
    return {name: (kind.dtype, values.shape)}


def _write_item(write: Write, item: Item) -> None:
    name, values, kind = item
    if kind.packed:
        from nntcli.weights.packed_tensors import write_packed

        write_packed(write, values, kind.packed)
    elif kind.dtype.is_quantized:
        from nntcli.weights.quantized_tensors import write_integers

        scales = write_integers(write, name, values, kind)
        write(scales.tobytes())
    else:
        write_tensor(write, name.removeprefix(STATE_PREFIX), values, kind.dtype)


def _encode_header(metadata: dict[str, Any], entries: Entries) -> bytes:
    header: dict[str, Any] = {"__metadata__": {key: str(value) for key, value in metadata.items()}}
    codes = {dtype: code for code, dtype in (DTYPES | INTEGER_DTYPES | WORD_DTYPES).items()}
    offset = 0
    for name, (dtype, shape) in entries.items():
        end = offset + _bytes_of(dtype, shape)
        header[name] = {"dtype": codes[dtype], "shape": shape, "data_offsets": (offset, end)}
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(LENGTH_BYTES, "little") + text


def _checksum_digits(header: bytes) -> range | None:
    """Where the checksum is among a file's first bytes."""
    found = re.search(rb'"%s":"(\d{%d})"' % (CHECKSUM_KEY.encode(), NUMBER_DIGITS), header)
    return range(*found.span(1)) if found else None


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
    return _with_scales(_with_packed(_read_entries(file), file.path), file.path)


def _with_packed(header: Header, path: Path) -> Header:
    if PACKED_KEY not in header.metadata:
        return header
    from nntcli.weights.packed_tensors import parse_record, with_packed

    views = parse_record(header.metadata[PACKED_KEY], path)
    return header._replace(tensors=with_packed(header.tensors, views, path))


def _with_scales(header: Header, path: Path) -> Header:
    stored = (each for each in header.tensors.values() if isinstance(each, StoredTensor))
    text = header.metadata.get(QUANTIZED_KEY, "")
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
    # If the version itself is damaged, the checksum still shows it.
    if version >= CHECKSUM_VERSION or len(metadata.get(CHECKSUM_KEY, "")) == NUMBER_DIGITS:
        _verify_checksum(file, data_start)
    if "nntcli_format" not in metadata:  # another program may mean other things by the same keys
        metadata = {}
    defaults = Progress._field_defaults.items()
    progress = Progress(*(type(default)(metadata.get(key, default)) for key, default in defaults))
    dtypes = DTYPES | INTEGER_DTYPES | (WORD_DTYPES if PACKED_KEY in metadata else {})
    tensors = {
        name: _parse_entry(file, data_start, dtypes, name, entry) for name, entry in entries.items()
    }
    return Header(metadata, progress, tensors)


def _verify_checksum(file: TensorFile, data_start: int) -> None:
    header, hint = file.read(0, data_start), "Copy the file again."
    if not (digits := _checksum_digits(header)):
        raise InputError(file.path, "it is damaged: its checksum is missing", hint)
    checksum = adler32(header[: digits.start])
    for offset in range(digits.stop, file.size, CHECKSUM_CHUNK_BYTES):
        checksum = adler32(file.read(offset, CHECKSUM_CHUNK_BYTES), checksum)
    if checksum != int(header[digits.start : digits.stop]):
        raise InputError(file.path, "it is damaged: its bytes do not match its checksum", hint)


def _parse_entry(
    file: TensorFile, data_start: int, dtypes: dict[str, DType], name: str, entry: dict[str, Any]
) -> StoredTensor | InputError:
    code, shape, (start, end) = str(entry["dtype"]), tuple(entry["shape"]), entry["data_offsets"]
    if not all(type(number) is int for number in (*shape, start, end)):
        raise TypeError
    if not 0 <= start <= end <= file.size - data_start:
        raise ValueError
    if not (dtype := dtypes.get(code)):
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
    header = _with_packed(first._replace(tensors=tensors), index)
    return list(shards.values()), _with_scales(header, index)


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
