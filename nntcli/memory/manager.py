"""A run's pools: one for the tensors that last, an arena that all steps share, and files.

The PoolLayout says where each tensor is, and holds no memory. The Manager allocates it.
"""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from numpy.typing import NDArray

from nntcli.executable.format import Location, Pool, PoolKind
from nntcli.memory.plan import MemoryPlan, RunPlan
from nntcli.memory.pool import Memory, side_by_side, total_bytes
from nntcli.ops.tensor import Tensor, View
from nntcli.runtime.pools import FilePool, LoadedPool, TensorPool


class PoolLayout:
    """It knows lasting tensors by name, so it can be passed from one process to another."""

    def __init__(self, plan: RunPlan, in_weight_files: Mapping[str, Location] = {}) -> None:
        """`in_weight_files` says where the weights that the plan streams are stored."""
        self.weights = Pool("weights", PoolKind.MEMORY, total_bytes(plan.resident))
        self.arena = Pool("arena", PoolKind.MEMORY, plan.arena_bytes)
        self.swap_file = Pool("swap file", PoolKind.FILE, plan.swap_file_bytes)
        self._lasting_file_bytes = total_bytes(plan.in_swap_file)
        self.streamed = {tensor.name for tensor, stream in plan.absent.items() if stream}
        placed = _within(self.weights, side_by_side(plan.resident))
        placed |= _within(self.swap_file, side_by_side(plan.in_swap_file))
        self.lasting = {tensor.name: location for tensor, location in placed.items()}
        self.lasting |= {name: in_weight_files[name] for name in self.streamed}

    def is_in_swap_file(self, tensor: Tensor) -> bool:
        return self.lasting[tensor.name].pool == self.swap_file

    def of_lasting(self, tensors: Iterable[Tensor]) -> dict[Tensor, Location]:
        return {tensor: self.lasting[tensor.name] for tensor in tensors}

    def of_step(self, plan: MemoryPlan) -> dict[Tensor, Location]:
        assert plan.arena_bytes <= self.arena.size
        own = _within(self.arena, plan.offsets)
        own |= _within(self.swap_file, plan.file_offsets, self._lasting_file_bytes)
        used = (view.tensor for op in plan.step.ops for view in op.views)
        return own | self.of_lasting(tensor for tensor in used if tensor not in own)

    def borrow_arena(self, tensors: Iterable[Tensor]) -> dict[Tensor, Location]:
        """Between steps the arena is free, so tensors that are kept in files can pass through."""
        offsets = side_by_side(tensors)
        assert total_bytes(offsets) <= self.arena.size
        return _within(self.arena, offsets)


def _within(pool: Pool, offsets: Mapping[Tensor, int], start: int = 0) -> dict[Tensor, Location]:
    return {tensor: Location(pool, start + offset) for tensor, offset in offsets.items()}


class Manager:
    def __init__(
        self, layout: PoolLayout, lasting: Iterable[Tensor], files: Mapping[Pool, FilePool] = {}
    ) -> None:
        self.layout, self.files = layout, files
        self.tensor_pool = TensorPool(layout.arena.size)
        self.pools: dict[Pool, LoadedPool] = {
            layout.weights: TensorPool(layout.weights.size),
            layout.arena: self.tensor_pool,
            **files,
        }
        resident = (t for t in lasting if layout.lasting[t.name].pool == layout.weights)
        self.weight_pool = self.memory_at(layout.of_lasting(resident))

    def array_between_steps(self, view: View) -> NDArray[Any]:
        """The memory of a lasting tensor. One that is in the swap file borrows the arena."""
        if view.tensor in self.weight_pool.places:
            return self.weight_pool.array(view)
        return self.memory_at(self.layout.borrow_arena([view.tensor])).array(view)

    def read_swapped(self, view: View, values: NDArray[Any]) -> None:
        """Fills `values` from the swap file, starting at the view's first value."""
        self._move(os.preadv, view, values)

    def write_swapped(self, view: View, values: NDArray[Any]) -> None:
        self._move(os.pwritev, view, values)

    def _move(self, call: Callable[..., int], view: View, values: NDArray[Any]) -> None:
        pool, start = self.layout.lasting[view.tensor.name]
        self.files[pool].move(call, values, start + view.tensor.dtype.bytes_of(view.offset))

    def memory_at(self, locations: Mapping[Tensor, Location]) -> Memory:
        return Memory({t: (self.pools[pool], offset) for t, (pool, offset) in locations.items()})
