"""A thread that asks the system to read ahead what will soon be loaded or swapped in.

That fills the page cache, which the system can take back, so it costs the process no memory.
"""

import os
import struct
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from nntcli.executable.format import FILE_SPAN

REQUEST = struct.Struct("qq")
ADVICE_BYTES = 2**19  # Linux cuts longer advice short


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
    while not ending.is_set():
        for place, size in REQUEST.iter_unpack(os.read(pipe, 256 * REQUEST.size)):
            descriptor, start = divmod(place, FILE_SPAN)
            with suppress(OSError):  # it is only advice
                for done in range(0, size, ADVICE_BYTES):
                    length = min(ADVICE_BYTES, size - done)
                    os.posix_fadvise(descriptor, start + done, length, os.POSIX_FADV_WILLNEED)
