"""Decodes a set of pictures into the cache, at the model's input size, with values from 0 to 255.

A set is stored as bytes, or as float32 if any of its pictures has more than 8 bits.
"""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from nntcli import system
from nntcli.config.values import Shape
from nntcli.data.cache import decoded
from nntcli.data.folder_sets import Samples, list_files, write_records
from nntcli.data.folders import PICTURES, Source, Survey, name_of, samples_in, survey
from nntcli.data.listener import Listener
from nntcli.data.ports import Port
from nntcli.data.resizing import STRETCH, Resizing
from nntcli.data.stored import FLOAT32, UINT8
from nntcli.errors import InputError
from nntcli.memory.allowance import Need, check_room

CHANNELS = (1, 3, 4)
PLUGIN_BYTES = 3 << 20  # Pillow's code for one format, which a picture's estimate includes


class _Reader:
    """Decodes pictures in a child process, and refuses one that exceeds the memory budget."""

    def __init__(self, shape: Shape, found: Survey, resizing: Resizing) -> None:
        from nntcli.data.pictures import decoding as picture_files

        self._files, self._shape, self._largest_checked = picture_files, shape, 0
        self._resizing, self._sorting_bytes = resizing, found.sorting_bytes
        system.bypass_heap_for_large_blocks()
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
) -> Samples:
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
    listing = list_files(source, PICTURES, labelled, classes, listener)

    def decode(file: IO[bytes]) -> tuple[str, str]:
        listing.check_room_to_sort()
        read = _Reader(shape, listing.found, resizing).read
        dtype: np.dtype[Any] = UINT8
        if (digest := write_records(file, listing.records(read, listener), dtype)) is None:
            dtype = FLOAT32
            digest = write_records(file, listing.records(read, listener), dtype)
        listing.write_names(file, shape.size * dtype.itemsize)
        return str(digest), dtype.str

    key = "pictures", listing.found.stamp, shape, listing.classes, resizing
    file, (digest, dtype) = decoded(key, decode, files)
    return listing.stored(file, shape, np.dtype(dtype), digest)


def decoding_need(source: Source, shape: Shape, labelled: bool, resizing: Resizing) -> Need:
    """Estimates the memory to decode the most demanding picture, from the headers alone."""
    found = survey(source, PICTURES, labelled)
    names = (name for name, _ in samples_in(source, PICTURES, labelled, order=iter))
    return system.run_in_child(lambda: _Reader(shape, found, resizing).largest_need(names))
