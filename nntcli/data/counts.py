"""Guesses for `init` whether whole-number labels are classes, or amounts such as counts."""

import re
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from nntcli.data.task import TaskKind

MAX_NUMBERED_CLASSES = 30
MIN_AMOUNTS = 5  # labels with fewer different values are classes
MIN_FOR_A_TAIL = 8  # different values, to judge labels by how rare the largest is

_CLASS_WORDS = {
    "class",
    "label",
    "category",
    "kind",
    "type",
    "digit",
    "group",
    "cluster",
    "code",
    "species",
}
_COUNT_WORDS = {"count", "counts", "cnt", "num", "n", "qty", "quantity", "total", "amount", "age"}


def words_of(name: str) -> set[str]:
    return set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def named_as(name: str) -> TaskKind | None:
    """The task that a column's name suggests: `age_group` has classes, unlike `visitCount`."""
    words = words_of(name)
    if words & {"size", "of"}:  # as in group_size and lines_of_code
        return "regression" if "number" in words else None
    if words & _CLASS_WORDS:
        return "classification"
    return "regression" if words & _COUNT_WORDS else None


class Trend:
    """How much of the inputs' variance the labels explain as classes, and how much as amounts.

    If the labels are amounts, inputs mostly rise or fall with them, so a straight line explains
    nearly as much as a mean for each label does. For k classes in an arbitrary order, a line
    explains only about 1 / (k - 1) of that.
    """

    def __init__(self, labels: NDArray[np.float64]) -> None:
        self._labels = labels
        self._groups = np.unique(labels, return_inverse=True)[1]
        self._by_means = self._by_line = 0.0

    def add(self, column: NDArray[np.float64]) -> None:
        """Adds one input column, with a value for each label. Either may be NaN."""
        has_both = ~(np.isnan(column) | np.isnan(self._labels))
        if has_both.sum() < 2:
            return
        x, y = column[has_both], self._labels[has_both]
        x, y, groups = x - x.mean(), y - y.mean(), self._groups[has_both]
        if not (x.any() and y.any()):
            return
        x, y = x / abs(x).max(), y / abs(y).max()
        counts, sums = np.bincount(groups), np.bincount(groups, x)
        by_means = (sums**2 / np.maximum(counts, 1)).sum() / (x @ x)
        # What pure noise explains is about chi-squared. An input counts only if it is well above.
        freedom = np.count_nonzero(counts) - 1
        if by_means * len(x) > freedom + 5 * (2 * freedom) ** 0.5:
            self._by_means += by_means - freedom / len(x)
            self._by_line += (x @ y) ** 2 / ((x @ x) * (y @ y))

    @property
    def is_linear(self) -> bool | None:
        """None if no input is related to the labels."""
        return bool(self._by_line > 0.6 * self._by_means) if self._by_means else None


def are_counts(frequencies: Mapping[float, int], is_linear: bool | None) -> bool:
    """`is_linear` is from a `Trend`. If it is None, labels are counts if the largest is rare."""
    if len(frequencies) < MIN_AMOUNTS:
        return False
    if is_linear is not None:
        return is_linear
    is_largest_rare = 10 * frequencies[max(frequencies)] <= max(frequencies.values())
    return len(frequencies) >= MIN_FOR_A_TAIL and is_largest_rare
