"""Real memory behind tensors."""

from collections.abc import Callable, Iterable, Mapping
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nntcli import system
from nntcli.errors import NntcliError
from nntcli.ops.dividing import round_up
from nntcli.ops.swap import FILE_SPAN
from nntcli.ops.tensor import Tensor, View

ALIGNMENT = 64  # a cache line, and the widest vector


def aligned(size: int) -> int:
    return round_up(size, ALIGNMENT)


def total_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(aligned(tensor.bytes) for tensor in tensors)


def side_by_side(tensors: Iterable[Tensor], start: int = 0) -> dict[Tensor, int]:
    offsets = {}
    for tensor in dict.fromkeys(tensors):
        offsets[tensor], start = start, start + aligned(tensor.bytes)
    return offsets


class Pool:
    address: int

    def holding(self, offsets: Mapping[Tensor, int]) -> "Memory":
        return Memory({tensor: (self, offset) for tensor, offset in offsets.items()})


class FilePool(Pool):
    """Only swapping can use its addresses."""

    def __init__(self, file: IO[bytes], failure: NntcliError) -> None:
        """`failure` is what to say if it cannot be read or written."""
        self.file, self.descriptor, self.failure = file, file.fileno(), failure
        self.address = self.descriptor * FILE_SPAN

    def move(self, call: Callable[..., int], values: NDArray[Any], position: int) -> None:
        """All of them, by `os.preadv` or `os.pwritev`."""
        rest = values.data.cast("B")
        while rest:
            try:
                moved = call(self.descriptor, [rest], position)
            except OSError:
                moved = 0
            if not moved:
                raise self.failure
            rest, position = rest[moved:], position + moved


class TensorPool(Pool):
    """One block of zeroed memory."""

    def __init__(self, size: int) -> None:
        self.pages = system.allocate(size)
        self.address = system.address_of(self.pages)


class Memory(NamedTuple):
    """Where some tensors are: each one's pool, and its offset there in bytes."""

    places: dict[Tensor, tuple[Pool, int]]

    def __or__(self, other: "Memory") -> "Memory":
        return Memory(self.places | other.places)

    def address(self, view: View) -> int:
        pool, offset = self.places[view.tensor]
        return pool.address + offset + view.tensor.dtype.bytes_of(view.offset)

    def array(self, view: View) -> NDArray[Any]:
        """A NumPy window on the view, not a copy."""
        pool, _ = self.places[view.tensor]
        assert isinstance(pool, TensorPool)
        strides = [view.tensor.dtype.bytes_of(stride) for stride in view.strides]
        start = self.address(view) - pool.address
        return np.ndarray(view.shape, view.tensor.dtype.numpy, pool.pages, start, strides)


def allocate_each(tensors: Iterable[Tensor]) -> Memory:
    """A new pool in which no two tensors share memory."""
    offsets = side_by_side(tensors)
    return TensorPool(total_bytes(offsets)).holding(offsets)
