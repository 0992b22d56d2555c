"""Which ops of a step read and write each tensor."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable

from nntcli.ops.step import Step
from nntcli.ops.tensor import Tensor, View


class Flow:
    """Ops are given by their positions in the step, in order and once each."""

    def __init__(self, step: Step) -> None:
        self.results = step.results
        self.readers: dict[Tensor, list[int]] = defaultdict(list)
        self.writers: dict[Tensor, list[int]] = defaultdict(list)
        for position, op in enumerate(step.ops):
            for users, views in ((self.readers, op.reads), (self.writers, op.writes)):
                for view in views:
                    if (earlier := users[view.tensor])[-1:] != [position]:
                        earlier.append(position)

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
