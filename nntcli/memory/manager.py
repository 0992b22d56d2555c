"""The Manager owns a run's memory: a pool for what lasts, and one arena that all steps share."""

from collections.abc import Iterable

from nntcli.memory.plan import MemoryPlan
from nntcli.memory.pool import Memory, TensorPool, allocate_each
from nntcli.ops.tensor import Tensor


class Manager:
    def __init__(self, lasting: Iterable[Tensor], plans: Iterable[MemoryPlan]) -> None:
        """`lasting` are the weights, the optimizer's state and the controls."""
        self.weight_pool = allocate_each(lasting)
        self.tensor_pool = TensorPool(max(plan.arena_bytes for plan in plans))

    def memory_of(self, plan: MemoryPlan) -> Memory:
        assert plan.arena_bytes <= len(self.tensor_pool.pages)
        return self.weight_pool | self.tensor_pool.holding(plan.offsets)
