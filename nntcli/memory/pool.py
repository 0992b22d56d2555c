"""Tensors in pools of real memory."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from numpy.typing import NDArray

from nntcli.ops.dividing import round_up
from nntcli.ops.tensor import Tensor, View
from nntcli.runtime.pools import LoadedPool, TensorPool

ALIGNMENT = 64  # a cache line, and the widest vector


def aligned(size: int) -> int:
    return round_up(size, ALIGNMENT)


def total_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(aligned(tensor.bytes) for tensor in tensors)


def side_by_side(tensors: Iterable[Tensor]) -> dict[Tensor, int]:
    """Offsets that put the tensors one after another."""
    offsets, end = {}, 0
    for tensor in dict.fromkeys(tensors):
        offsets[tensor] = end
        end += aligned(tensor.bytes)
    return offsets


class Memory(NamedTuple):
    """Where some tensors are: each one's pool, and its offset there in bytes."""

    places: dict[Tensor, tuple[LoadedPool, int]]

    @classmethod
    def within(cls, pool: LoadedPool, offsets: Mapping[Tensor, int]) -> "Memory":
        return cls({tensor: (pool, offset) for tensor, offset in offsets.items()})

    def __or__(self, other: "Memory") -> "Memory":
        return Memory(self.places | other.places)

    def array(self, view: View) -> NDArray[Any]:
        """A NumPy array that shares the view's memory."""
        pool, offset = self.places[view.tensor]
        dtype = view.tensor.dtype
        assert isinstance(pool, TensorPool) and dtype.numpy
        start = offset + dtype.bytes_of(view.offset)
        return pool.array(start, dtype.numpy, view.shape, view.strides)


def allocate_each(tensors: Iterable[Tensor]) -> Memory:
    """A new pool in which no two tensors share memory."""
    offsets = side_by_side(tensors)
    return Memory.within(TensorPool(total_bytes(offsets)), offsets)
