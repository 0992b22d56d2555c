"""Real memory behind tensors."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nntcli import system
from nntcli.ops.op import round_up
from nntcli.ops.tensor import ITEM_BYTES, Tensor, View

ALIGNMENT = 64  # a cache line, and the widest vector


def aligned(size: int) -> int:
    return round_up(size, ALIGNMENT)


class TensorPool:
    """One block of zeroed memory."""

    def __init__(self, size: int) -> None:
        self.pages = system.allocate(size)
        self.address = system.address_of(self.pages)

    def holding(self, offsets: Mapping[Tensor, int]) -> "Memory":
        return Memory({tensor: (self, offset) for tensor, offset in offsets.items()})


class Memory(NamedTuple):
    """Where some tensors are: each one's pool, and its offset there in bytes."""

    places: dict[Tensor, tuple[TensorPool, int]]

    def __or__(self, other: "Memory") -> "Memory":
        return Memory(self.places | other.places)

    def address(self, view: View) -> int:
        pool, offset = self.places[view.tensor]
        return pool.address + offset + view.offset * ITEM_BYTES[view.tensor.dtype]

    def array(self, view: View) -> NDArray[Any]:
        """A NumPy window on the view, not a copy."""
        pool, _ = self.places[view.tensor]
        strides = [stride * ITEM_BYTES[view.tensor.dtype] for stride in view.strides]
        start = self.address(view) - pool.address
        return np.ndarray(view.shape, view.tensor.dtype, pool.pages, start, strides)


def allocate_each(tensors: Iterable[Tensor]) -> Memory:
    """A new pool in which no two tensors share memory."""
    offsets, end = {}, 0
    for tensor in dict.fromkeys(tensors):
        offsets[tensor], end = end, end + aligned(tensor.bytes)
    return TensorPool(end).holding(offsets)
