"""Chooses the cheapest ways to free memory, until no op has too much of it alive."""

import heapq
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")

BytesByOp = NDArray[np.int64]

NEARLY_BEST = 0.9
"""Insisting on the very best would renew the gains of all similar savings after each choice."""


class Saving(NamedTuple, Generic[T]):
    """A measure that frees `size` bytes during some ops, and the time that it costs."""

    measure: T
    size: int
    spans: list[slice]  # of the positions of ops
    seconds: float

    def apply(self, excess: BytesByOp) -> None:
        for span in self.spans:
            excess[span] -= self.size

    def undo(self, excess: BytesByOp) -> None:
        for span in self.spans:
            excess[span] += self.size

    def gain(self, excess: BytesByOp) -> int:
        """The excess that it would remove, summed over the ops."""
        total = 0
        for span in self.spans:
            removed = np.minimum(excess[span], self.size)
            total += int(np.maximum(removed, 0, out=removed).sum())
        return total


def cover(excess: BytesByOp, savings: Sequence[Saving[T]]) -> list[T]:
    """The measures that remove the excess, best first; or as much of it as they can.

    This is a greedy cover: it takes a saving that removes nearly the most excess for its time.
    Gains only shrink as others are taken, so only the gain at the head of the queue is renewed.
    """
    if excess.max(initial=0) <= 0:
        return []
    excess, chosen = excess.copy(), []
    queue = [(-np.inf, number) for number in range(len(savings))]
    while queue:
        _, number = heapq.heappop(queue)
        saving = savings[number]
        worth = saving.gain(excess) / saving.seconds
        if not worth:
            continue
        if queue and worth < -queue[0][0] * NEARLY_BEST:
            heapq.heappush(queue, (-worth, number))
        else:
            saving.apply(excess)
            chosen.append(number)
    # Later choices may have made earlier ones needless.
    needless = set()
    for number in sorted(chosen, key=lambda number: -savings[number].seconds):
        savings[number].undo(excess)
        if savings[number].gain(excess):
            savings[number].apply(excess)
        else:
            needless.add(number)
    return [savings[number].measure for number in chosen if number not in needless]
