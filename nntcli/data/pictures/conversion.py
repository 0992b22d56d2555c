"""Decodes a set of pictures into the cache, at the model's input size, with values from 0 to 255.

A set is stored as bytes, or as float32 if any of its pictures has more than 8 bits.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from nntcli import system
from nntcli.config.values import Shape
from nntcli.data.cache import decoded
from nntcli.data.listener import Listener
from nntcli.data.pictures.folders import (
    Source,
    Survey,
    name_of,
    pictures_in,
    survey,
)
from nntcli.data.ports import Port
from nntcli.data.resizing import STRETCH, Resizing
from nntcli.data.stored import FLOAT32, UINT8, StoredArray
from nntcli.errors import InputError
from nntcli.memory.allowance import Need, check_room
from nntcli.wording import nearest

CHANNELS = (1, 3, 4)
PLUGIN_BYTES = 3 << 20  # Pillow's code for one format, which a picture's estimate includes


class Pictures(NamedTuple):
    pixels: StoredArray
    numbers: StoredArray  # each picture's class number; zeros without classes
    classes: list[str]

    def names(self) -> Iterator[str]:
        """Yields each picture's path. The paths follow the records in the cache file."""
        with open(self.pixels.file.fileno(), "rb", closefd=False) as file:
            file.seek(self.pixels.count * self.pixels.record_bytes)
            for _ in range(self.pixels.count):
                yield json.loads(file.readline())


class _Reader:
    """Decodes pictures in a child process, and refuses one that exceeds the memory budget."""

    def __init__(self, shape: Shape, found: Survey, resizing: Resizing) -> None:
        from nntcli.data.pictures import decoding as picture_files

        self._files, self._shape, self._largest_checked = picture_files, shape, 0
        self._resizing, self._sorting_bytes = resizing, found.sorting_bytes
        system.return_freed_memory()
        # Measured once, so that the estimate does not depend on which pictures were read before.
        self._held = self._measure()

    def read(self, name: str) -> NDArray[Any]:
        return self._files.read_pixels(
            name, self._shape, partial(self._check, name), self._resizing
        )

    def largest_need(self, names: Iterable[str]) -> Need:
        needed_bytes = partial(self._files.needed_bytes, shape=self._shape, resizing=self._resizing)
        size, name = max((needed_bytes(name), name) for name in names)
        held = max(self._held, self._measure() - PLUGIN_BYTES)  # several formats load more code
        return Need(name, self._files.DECODING, size, held)

    def _measure(self) -> int:
        return system.resident_bytes() + self._sorting_bytes

    def _check(self, name: str, size: int) -> None:
        if size > self._largest_checked:  # a check takes longer than decoding a small picture
            check_room(Need(name, self._files.DECODING, size, self._held))
            self._largest_checked = size


def open_pictures(
    source: Source,
    port: Port,
    classes: Sequence[str] | None,
    listener: Listener,
    files: ExitStack,
    labelled: bool = True,
    resizing: Resizing = STRETCH,
) -> Pictures:
    """Opens the pictures through the cache. If `labelled`, each subfolder is a class.

    Classes are numbered as in `classes`, or else in the order of their names.
    """
    where, shape = name_of(source), port.shape
    if shape.channels not in CHANNELS:
        cause = f"pictures have 1, 3 or 4 channels, but [{port.layer}] takes {shape}"
        raise InputError(where, cause, "Give it an input_shape such as 3:64:64.")
    if not resizing.covers(shape):
        size = "x".join(map(str, resizing.size))
        cause = f"pictures that are resized to {size} are too small for [{port.layer}], {shape}"
        raise InputError(where, cause, "Give train_set a larger 'resize'.")
    found = survey(source, labelled)
    if found.skipped:
        what = "pictures in a class's folder" if labelled else "pictures of a known format"
        listener.notice(
            f"{where}: skipped {found.skipped:,} file(s) that are not {what}, "
            f"such as {found.first_skipped}."
        )
    known = list(classes or found.classes) if labelled else []
    numbers = {name: number for number, name in enumerate(known)}
    unknown = [name for name in found.classes if name not in numbers]
    if labelled and unknown:
        hint = nearest(unknown[0], known)
        raise InputError(Path(where, unknown[0]), "the model knows no such class", hint)

    def records(reader: _Reader) -> Iterator[tuple[NDArray[Any], int]]:
        for done, (name, folder) in enumerate(pictures_in(source, labelled)):
            pixels = reader.read(name)
            listener.progress(f"decoding {where}", done / found.total)
            yield pixels, numbers.get(folder, 0)

    def decode(file: IO[bytes]) -> tuple[str, str]:
        check_room(Need(where, "listing its files", found.sorting_bytes, system.resident_bytes()))
        reader = _Reader(shape, found, resizing)
        dtype: np.dtype[Any] = UINT8
        if (digest := _write_records(file, records(reader), dtype)) is None:
            dtype = FLOAT32
            digest = _write_records(file, records(reader), dtype)
        if file.tell() != found.total * (shape.size * dtype.itemsize + 4):
            raise InputError(where, "the folder changed while it was read", "Try again.")
        file.writelines(
            f"{json.dumps(name)}\n".encode() for name, _ in pictures_in(source, labelled)
        )
        listener.progress("", 1)
        return str(digest), dtype.str

    key = "pictures", found.stamp, shape, known, resizing
    file, (digest, dtype) = decoded(key, decode, files)
    size = shape.size * np.dtype(dtype).itemsize
    pixels = StoredArray(where, file, 0, size + 4, found.total, shape, np.dtype(dtype), digest)
    labels = replace(pixels, start=size, shape=(), dtype=FLOAT32, digest=f"{digest}y")
    return Pictures(pixels, labels, known)


def _write_records(
    file: IO[bytes], records: Iterable[tuple[NDArray[Any], int]], dtype: np.dtype[Any]
) -> str | None:
    """Rewrites the file, and returns its checksum, or None if `dtype` would round a picture."""
    file.seek(0)
    checksum = 0
    for pixels, number in records:
        if not np.can_cast(pixels.dtype, dtype):
            return None
        for part in (np.ascontiguousarray(pixels, dtype).data, np.float32(number).tobytes()):
            file.write(part)
            checksum = crc32(part, checksum)
    return f"{checksum:08x}"


def decoding_need(source: Source, shape: Shape, labelled: bool, resizing: Resizing) -> Need:
    """Estimates the memory to decode the most demanding picture, from the headers alone."""
    found = survey(source, labelled)
    names = (name for name, _ in pictures_in(source, labelled, order=iter))
    return system.run_in_child(lambda: _Reader(shape, found, resizing).largest_need(names))
