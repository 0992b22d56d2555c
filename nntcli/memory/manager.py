"""The Manager owns a run's memory: a pool for what lasts, and one arena that all steps share."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nntcli.memory.plan import MemoryPlan, RunPlan
from nntcli.memory.pool import (
    FilePool,
    Memory,
    TensorPool,
    allocate_each,
    side_by_side,
    total_bytes,
)
from nntcli.ops.tensor import Tensor


class Manager:
    def __init__(self, plan: RunPlan, swap_file: FilePool | None = None) -> None:
        self.weight_pool = allocate_each(plan.resident)
        self.tensor_pool = TensorPool(plan.arena_bytes)
        self._absent, self._swap_file = plan.absent, swap_file
        self._in_swap_file = side_by_side(plan.in_swap_file)

    def memory_of(self, plan: MemoryPlan) -> Memory:
        assert plan.arena_bytes <= len(self.tensor_pool.pages)
        memory = self.weight_pool | self.tensor_pool.holding(plan.offsets)
        if self._swap_file:
            start = total_bytes(self._in_swap_file)
            own = {tensor: start + offset for tensor, offset in plan.file_offsets.items()}
            memory |= self._swap_file.holding(self._in_swap_file | own)
        return memory

    def lent_to(self, tensors: list[Tensor]) -> Memory:
        """Where lasting tensors are while they are `present`: absent ones borrow the arena."""
        absent = side_by_side(tensor for tensor in tensors if tensor in self._absent)
        assert total_bytes(absent) <= len(self.tensor_pool.pages)
        resident = {t: self.weight_pool.places[t] for t in tensors if t not in absent}
        return Memory(resident) | self.tensor_pool.holding(absent)

    @contextmanager
    def present(self, reads: list[Tensor], writes: list[Tensor]) -> Iterator[Memory]:
        """Only between steps."""
        memory = self.lent_to([*reads, *writes])
        self._transfer(os.preadv, reads, memory)
        yield memory
        self._transfer(os.pwritev, writes, memory)

    def _transfer(self, move: Callable[..., int], tensors: list[Tensor], memory: Memory) -> None:
        for tensor in (tensor for tensor in tensors if tensor in self._in_swap_file):
            assert self._swap_file
            self._swap_file.move(move, memory.array(tensor.flat), self._in_swap_file[tensor])
