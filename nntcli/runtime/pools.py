"""The memory or the file that stands behind a pool of an executable."""

from collections.abc import Callable
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from nntcli import system
from nntcli.errors import NntcliError
from nntcli.executable.format import FILE_SPAN


class TensorPool:
    """One block of zeroed memory."""

    def __init__(self, size: int) -> None:
        self.pages = system.allocate(size)
        self.address = system.address_of(self.pages)

    @property
    def words(self) -> NDArray[np.int64]:
        return np.frombuffer(self.pages, np.int64)

    def array(
        self, offset: int, storage: str, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> NDArray[Any]:
        """A NumPy array that shares the pool's memory. `strides` count values."""
        dtype = np.dtype(storage)
        byte_strides = [stride * dtype.itemsize for stride in strides]
        return np.ndarray(shape, dtype, self.pages, offset, byte_strides)


class FilePool:
    """An open file. Only kernels that read and write files understand its addresses."""

    def __init__(self, file: IO[bytes], failure: NntcliError) -> None:
        """`failure` is the error to raise if the file cannot be read or written."""
        self.file, self.descriptor, self.failure = file, file.fileno(), failure
        self.address = self.descriptor * FILE_SPAN

    def move(self, call: Callable[..., int], values: NDArray[Any], position: int) -> None:
        """Reads or writes all the values; `call` is `os.preadv` or `os.pwritev`."""
        rest = values.data.cast("B")
        while rest:
            try:
                moved = call(self.descriptor, [rest], position)
            except OSError:
                moved = 0
            if not moved:
                raise self.failure
            rest, position = rest[moved:], position + moved


LoadedPool = TensorPool | FilePool
