"""Opens raw records, .npy, .npz and IDX files as StoredArrays."""

import os
import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np

from nntcli.data.stored import CHUNK_BYTES, FLOAT32, StoredArray, Watch, spool
from nntcli.errors import InputError
from nntcli.wording import listed

NPY_MAGIC = b"\x93NUMPY"
IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
DAMAGE = (OSError, EOFError, ValueError, RuntimeError, struct.error, zlib.error)
SET_SUFFIXES = {"train_set": ["train"], "valid_set": ["val", "valid"], "test_set": ["test"]}
KNOWN_FORMATS = "Use raw float32 records (.dat), .npy, .npz or IDX."


def open_records(
    path: Path,
    sizes: Sequence[int],
    files: ExitStack,
    own_dtype: str | None = None,
    advice: str = "",
) -> list[StoredArray]:
    """NNTrainer's format: records of float32 fields, back to back. One array for each field.

    Records that nntcli has written for itself have their `own_dtype`, and may be rewritten.
    `advice` is added to the hint for a file of another size.
    """
    file, dtype = _open(path, files), np.dtype(own_dtype or FLOAT32)
    record_bytes = dtype.itemsize * sum(sizes)
    count, left_over = divmod(_size(file), record_bytes)
    if left_over:
        cause = f"{_size(file):,} bytes are {count:,} records and {left_over:,} bytes more"
        hint = f"A record of this model is {' + '.join(map(str, sizes))} float32 values."
        raise InputError(path, cause, f"{hint} {advice}".strip())
    watch = None if own_dtype else Watch(str(path), file)
    whole = StoredArray(str(path), file, 0, record_bytes, count, (), dtype, watch=watch)
    return [
        replace(whole, start=dtype.itemsize * sum(sizes[:index]), shape=(size,))
        for index, size in enumerate(sizes)
    ]


def open_array(path: Path, files: ExitStack) -> StoredArray:
    """An .npy or IDX file, gzipped or not."""
    file = original = _open(path, files)
    with _reading(path):
        if path.suffix.lower() == ".gz":
            import gzip

            file = _unpacked(gzip.GzipFile(fileobj=file), files)
        is_npy = os.pread(file.fileno(), len(NPY_MAGIC), 0) == NPY_MAGIC
        array = _npy(str(path), file, files) if is_npy else _idx(str(path), file)
    return replace(array, watch=Watch(str(path), original)) if array.file is original else array


def array_names(letter: str, data_set: str) -> list[str]:
    """The names that a set's x or y may have in an .npz: `x`, or Keras's such as `x_train`."""
    return [letter, *(f"{letter}_{suffix}" for suffix in SET_SUFFIXES[data_set])]


def names_in_archive(path: Path) -> set[str]:
    import zipfile

    with _reading(path, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return set(map(_array_name, archive.namelist()))


def _array_name(member: str) -> str:
    return member.removesuffix(".npy").lower()


def open_archive(
    path: Path, wanted: Sequence[Sequence[str]], files: ExitStack
) -> list[StoredArray]:
    """Opens arrays of an .npz file, each under the first of its possible names that exists."""
    import zipfile

    with _reading(path, zipfile.BadZipFile), zipfile.ZipFile(_open(path, files)) as archive:
        members, names = {_array_name(member): member for member in archive.namelist()}, []
        for choices in wanted:
            if not (found := [name for name in choices if name in members]):
                usual = min(choices, key=len)
                cause = f"there is no array '{usual}', only: {listed(members, 20)}"
                hint = "Name them x and y, x_train and y_train and so on, or after the layers."
                raise InputError(path, cause, hint)
            names.append(found[0])
        unpacked = {name: _unpacked(archive.open(members[name]), files) for name in set(names)}
        arrays = {name: _npy(f"{path}[{name}]", file, files) for name, file in unpacked.items()}
        return [arrays[name] for name in names]


def peek_sample_size(path: Path, names: Sequence[str] = ()) -> int | None:
    """The number of values in each sample of an array. Only its header is read.

    In an .npz file, the array is the first of `names` that is there.
    """
    require_file(path)
    with ExitStack() as files, _reading(path):
        stream: Any = files.enter_context(path.open("rb"))
        if names:
            import zipfile

            files.enter_context(_reading(path, zipfile.BadZipFile))
            archive = files.enter_context(zipfile.ZipFile(stream))
            members = {_array_name(member): member for member in archive.namelist()}
            found = [members[name] for name in names if name in members]
            if not found:
                return None
            stream = files.enter_context(archive.open(found[0]))
        elif path.suffix.lower() == ".gz":
            import gzip

            stream = gzip.GzipFile(fileobj=stream)
        is_npy = stream.peek(len(NPY_MAGIC)).startswith(NPY_MAGIC)
        shape = _npy_header(stream)[0] if is_npy else _idx_header(str(path), stream)[0]
        return prod(shape[1:])


def _npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape, whether the order is Fortran's, and the type."""
    if np.lib.format.read_magic(file)[0] == 1:
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def _npy(name: str, file: IO[bytes], files: ExitStack) -> StoredArray:
    shape, is_fortran, dtype = _npy_header(file)
    if dtype.kind not in "biuf":
        raise InputError(name, f"the array holds {dtype}, not numbers", "Save it as float32.")
    stored = _whole_file(name, file, shape, dtype)
    if not is_fortran:
        return stored
    # Mapped anew for each chunk, so that pages do not stay resident.
    mapped = partial(np.memmap, file, dtype, "r", stored.start, shape, "F")
    rows = max(CHUNK_BYTES // stored.record_bytes, 1)
    chunks = (mapped()[first : first + rows].tobytes() for first in range(0, stored.count, rows))
    return _whole_file(name, spool(chunks, files), shape, dtype)


def _idx_header(name: str, file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype[Any]]:
    zeros, kind, rank = struct.unpack(">HBB", file.read(4))
    if zeros or kind not in IDX_TYPES:
        raise InputError(name, "the format of this file is not known", KNOWN_FORMATS)
    return struct.unpack(f">{rank}I", file.read(4 * rank)), np.dtype(IDX_TYPES[kind])


def _idx(name: str, file: IO[bytes]) -> StoredArray:
    return _whole_file(name, file, *_idx_header(name, file))


def _whole_file(
    name: str, file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any]
) -> StoredArray:
    """The array that fills the file from its current position on."""
    if not shape or min(shape) < 1:
        raise InputError(name, f"the array has the shape {shape}, so it holds no samples")
    start, record_bytes = file.tell(), prod(shape[1:]) * dtype.itemsize
    if (found := _size(file) - start) != (expected := shape[0] * record_bytes):
        cause = f"an array of shape {shape} takes {expected:,} bytes, but the file has {found:,}"
        raise InputError(name, cause, "Copy or save it again.")
    return StoredArray(name, file, start, record_bytes, shape[0], shape[1:], dtype)


def require_file(path: Path) -> None:
    if not path.is_file():
        cause = "this is not a file" if path.exists() else "there is no such file"
        raise InputError(path, cause, "A path in a model file starts at that file's folder.")


def _open(path: Path, files: ExitStack) -> IO[bytes]:
    require_file(path)
    with _reading(path):
        file = files.enter_context(path.open("rb"))
    if not _size(file):
        raise InputError(path, "the file is empty")
    return file


def _size(file: IO[bytes]) -> int:
    return os.fstat(file.fileno()).st_size


def _unpacked(stream: Any, files: ExitStack) -> IO[bytes]:
    with stream:
        return spool(iter(partial(stream.read, CHUNK_BYTES), b""), files)


@contextmanager
def _reading(path: Path, *damage: type[Exception]) -> Iterator[None]:
    try:
        yield
    except DAMAGE + damage as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(path, f"cannot read the file: {reason}", KNOWN_FORMATS) from None
