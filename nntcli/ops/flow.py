"""Which ops of a step read and write each tensor."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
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
        self, ops: Iterable[Op], placeholders: Iterable[View], results: set[Tensor]
    ) -> None:
        self.results = results
        self.readers: dict[Tensor, list[int]] = defaultdict(list)
        self.writers: dict[Tensor, list[int]] = defaultdict(list)
        self._placeholders = {view.tensor for view in placeholders}
        for position, op in enumerate(ops):
            for users, views in ((self.readers, op.reads), (self.writers, op.writes)):
                for view in views:
                    if (earlier := users[view.tensor])[-1:] != [position]:
                        earlier.append(position)

    def writes(self, tensor: Tensor) -> list[int]:
        """Its writers, and -1 if it is filled before the first op."""
        return [-1] * (tensor in self._placeholders) + self.writers[tensor]

    def uses(self, tensor: Tensor) -> list[int]:
        return sorted({*self.writes(tensor), *self.readers[tensor]})

    def gaps(self, tensor: Tensor) -> list[Gap]:
        pairs = pairwise(self.uses(tensor))
        return [Gap(tensor, after, before) for after, before in pairs if before - after > 1]

    @property
    def private_tensors(self) -> list[Tensor]:
        """Those of the arena that nobody needs after the step."""
        tensors = dict.fromkeys([*self.readers, *self.writers])
        return [t for t in tensors if not (t.outlives_step or t in self.results)]

    def is_private(self, tensor: Tensor, *readers: int) -> bool:
        """Whether nothing but those ops needs the tensor's values."""
        is_kept = tensor.outlives_step or tensor in self.results
        return not is_kept and set(self.readers[tensor]) <= set(readers)

    def stay_unchanged(self, views: Iterable[View], after: int, before: int) -> bool:
        def next_write(view: View) -> int:
            writers = self.writers[view.tensor]
            index = bisect_right(writers, after)
            return writers[index] if index < len(writers) else before

        return all(next_write(view) >= before for view in views)
