"""A thread that asks the system to read ahead what will soon be loaded or swapped in.

That fills the page cache, which the system can take back, so it costs the process no memory.
"""

import os
import struct
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from time import monotonic

from nntcli import system
from nntcli.executable.format import FILE_SPAN

REQUEST = struct.Struct("qq")
ADVICE_BYTES = 2**19  # Linux cuts longer advice short
MAX_REQUESTS = 4096  # all that a pipe holds
ACTIVE_SECONDS = 5.0  # for which requests are followed, once the process has read from a disk
IDLE_SECONDS = 0.05  # otherwise they are dropped, this often


@contextmanager
def prefetcher() -> Iterator[int]:
    """Yields a pipe that takes requests: an address in a file (see `FILE_SPAN`), and a size."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)  # if the disk falls far behind, requests are dropped
    ending = threading.Event()
    thread = threading.Thread(target=_serve, args=(reader, ending), daemon=True)
    thread.start()
    try:
        yield writer
    finally:
        # An empty request wakes the thread. Closing the pipe would not, if a fork has it too.
        ending.set()
        request(writer, 0, [0], 0)
        if thread is not threading.current_thread():  # the garbage collector runs on any thread
            thread.join()
        os.close(writer)
        os.close(reader)


def request(pipe: int, descriptor: int, starts: Iterable[int], size: int) -> None:
    """Asks for `size` bytes of a file from each of those positions."""
    with suppress(BlockingIOError):
        os.write(pipe, b"".join(REQUEST.pack(descriptor * FILE_SPAN + at, size) for at in starts))


def _serve(pipe: int, ending: threading.Event) -> None:
    """While all is in the page cache, waking up for each request would only hold up a worker."""
    blocks, needed_until = system.blocks_read(), 0.0
    while not ending.is_set():
        requests = os.read(pipe, MAX_REQUESTS * REQUEST.size)
        earlier_blocks, blocks = blocks, system.blocks_read()
        if blocks > earlier_blocks:
            needed_until = monotonic() + ACTIVE_SECONDS
        if monotonic() > needed_until:
            ending.wait(IDLE_SECONDS)
            continue
        for place, size in REQUEST.iter_unpack(requests):
            _advise(place, size)


def _advise(place: int, size: int) -> None:
    descriptor, start = divmod(place, FILE_SPAN)
    with suppress(OSError):  # it is only advice
        for done in range(0, size, ADVICE_BYTES):
            length = min(ADVICE_BYTES, size - done)
            os.posix_fadvise(descriptor, start + done, length, os.POSIX_FADV_WILLNEED)
