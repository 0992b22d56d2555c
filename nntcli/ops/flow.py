"""Which ops of a step read and write each tensor."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from nntcli.ops.op import Op
from nntcli.ops.tensor import Tensor, View


class Gap(NamedTuple):
    """Between two ops, a tensor holds values that nothing uses."""

    tensor: Tensor
    after: int
    before: int


class Flow:
    """Ops are given by their positions in the step, in order and once each."""

    def __init__(
        self, ops: Sequence[Op], placeholders: Iterable[View], results: set[Tensor]
    ) -> None:
        self.results, self._ops = results, ops
        self._placeholders = {view.tensor for view in placeholders}

    @cached_property
    def readers(self) -> dict[Tensor, list[int]]:
        return _users(op.reads for op in self._ops)

    @cached_property
    def writers(self) -> dict[Tensor, list[int]]:
        return _users(op.writes for op in self._ops)

    def writes(self, tensor: Tensor) -> list[int]:
        """Its writers, after -1 if it is filled before the first op."""
        if tensor in self._placeholders:
            return [-1, *self.writers[tensor]]
        return self.writers[tensor]

    def uses(self, tensor: Tensor) -> list[int]:
        return sorted({*self.writes(tensor), *self.readers[tensor]})

    def gaps(self, tensor: Tensor) -> list[Gap]:
        pairs = pairwise(self.uses(tensor))
        return [Gap(tensor, after, before) for after, before in pairs if before - after > 1]

    @property
    def private_tensors(self) -> list[Tensor]:
        """The tensors whose values nobody needs after the step."""
        tensors = dict.fromkeys([*self.readers, *self.writers])
        return [t for t in tensors if not (t.outlives_step or t in self.results)]

    def is_private(self, tensor: Tensor, *readers: int) -> bool:
        """Whether nothing but those ops needs the tensor's values."""
        is_kept = tensor.outlives_step or tensor in self.results
        return not is_kept and set(self.readers[tensor]) <= set(readers)

    def stay_unchanged(self, views: Iterable[View], after: int, before: int) -> bool:
        """Whether no op between those two positions writes to any of the views' tensors."""

        def next_write(view: View) -> int:
            writers = self.writers[view.tensor]
            index = bisect_right(writers, after)
            return writers[index] if index < len(writers) else before

        return all(next_write(view) >= before for view in views)


def _users(accesses: Iterable[list[View]]) -> dict[Tensor, list[int]]:
    users: dict[Tensor, list[int]] = defaultdict(list)
    for position, views in enumerate(accesses):
        for view in views:
            earlier = users[view.tensor]
            if not earlier or earlier[-1] != position:
                earlier.append(position)
    return users
