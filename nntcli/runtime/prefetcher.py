"""Requests to the thread that reads ahead, which is in `kernels/prefetcher.py`."""

import os
import struct
from collections.abc import Iterable
from contextlib import suppress

from nntcli.executable.format import FILE_SPAN

REQUEST = struct.Struct("qq")


def request(pipe: int, descriptor: int, starts: Iterable[int], size: int) -> None:
    """Asks for `size` bytes of a file from each of those positions."""
    with suppress(BlockingIOError):
        os.write(pipe, b"".join(REQUEST.pack(descriptor * FILE_SPAN + at, size) for at in starts))
