"""Chooses the cheapest ways to free memory, until no op has too much of it alive."""

import heapq
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")

BytesByOp = NDArray[np.int64]


class Saving(NamedTuple, Generic[T]):
    measure: T
    size: int
    spans: list[slice]  # the ops at which it frees that many bytes
    seconds: float

    def change(self, excess: BytesByOp, sign: int) -> None:
        for span in self.spans:
            excess[span] += sign * self.size

    def gain(self, excess: BytesByOp) -> int:
        return sum(int(np.minimum(excess[span], self.size).clip(0).sum()) for span in self.spans)


def cover(excess: BytesByOp, savings: Sequence[Saving[T]]) -> list[T]:
    """The best first. Where even all of them are not enough, they do what they can.

    It takes what removes most excess for its time. A gain only ever shrinks, so only the
    leader's needs to be worked out anew.
    """
    excess, chosen = excess.copy(), []
    queue = [(-np.inf, number) for number in range(len(savings))]
    while queue:
        saving = savings[number := heapq.heappop(queue)[1]]
        if not (worth := saving.gain(excess) / saving.seconds):
            continue
        if queue and worth < -queue[0][0]:
            heapq.heappush(queue, (-worth, number))
        else:
            saving.change(excess, -1)
            chosen.append(number)
    # Later choices may have made earlier ones needless.
    for number in sorted(chosen, key=lambda number: -savings[number].seconds):
        savings[number].change(excess, +1)
        if savings[number].gain(excess):
            savings[number].change(excess, -1)
        else:
            chosen.remove(number)
    return [savings[number].measure for number in chosen]
