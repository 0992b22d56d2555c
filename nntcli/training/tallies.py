"""Running counts from which metrics are computed. They do not grow with the number of samples."""

from collections.abc import Iterator
from math import fsum, sqrt

import numpy as np
from numpy.typing import NDArray

from nntcli.data.ports import Port
from nntcli.ops.loss import UNSCORED
from nntcli.weights.values import BLOCK_VALUES, Array, pieces_of

MAX_CONFUSION_CLASSES = 128
PIECE_ROWS = 2**12
DIGITS = 14  # means are rounded to this, so that one of exactly 0.9 meets a bound of 0.9

Counts = NDArray[np.int64]
Numbers = NDArray[np.intp]


class Errors:
    """The errors of a regression."""

    names: tuple[str, ...] = ("mae", "rmse")

    def __init__(self) -> None:
        self._absolute, self._squared, self._count = 0.0, 0.0, 0

    def add(self, outputs: Array, labels: Array) -> None:
        for found, wanted in _pieces(outputs, labels, 2 * PIECE_ROWS):
            errors = found.astype(np.float64) - wanted
            self._absolute += float(abs(errors).sum())
            self._squared += float((errors * errors).sum())
        self._count += labels.size

    def values(self) -> tuple[float, ...]:
        return self._absolute / self._count, sqrt(self._squared / self._count)


class Classes:
    """Counts for rows along W that each have one class, after a softmax or a single sigmoid."""

    names: tuple[str, ...] = ("accuracy", "baseline_accuracy", "balanced_accuracy")

    def __init__(self, count: int) -> None:
        self.count, self.rows = count, 0
        self.actual, self.predicted, self.right = (np.zeros(count, np.int64) for _ in range(3))
        self.confusion: Counts | None = None
        """[actual, predicted]"""

    def add(self, outputs: Array, labels: Array) -> None:
        for found, wanted in _scored_classes(outputs, labels):
            np.add.at(self.actual, wanted, 1)
            np.add.at(self.predicted, found, 1)
            np.add.at(self.right, wanted[found == wanted], 1)
            if self.count <= MAX_CONFUSION_CLASSES:
                if self.confusion is None:
                    self.confusion = np.zeros((self.count, self.count), np.int64)
                np.add.at(self.confusion.ravel(), wanted * self.count + found, 1)
            self.rows += wanted.size

    def values(self) -> tuple[float, ...]:
        """The baseline always predicts the commonest class. Absent classes have no recall."""
        recalls = fsum(self.recall(n) for n in range(self.count) if self.actual.item(n))
        return (
            int(self.right.sum()) / self.rows,
            int(self.actual.max()) / self.rows,
            round(recalls / int(np.count_nonzero(self.actual)), DIGITS),
        )

    def precision(self, number: int) -> float:
        return _share(self.right.item(number), self.predicted.item(number))

    def recall(self, number: int) -> float:
        return _share(self.right.item(number), self.actual.item(number))


class Tags(Classes):
    """Counts for multi-label rows of sigmoids. A row is right only if all its labels are."""

    names = ("accuracy", "balanced_accuracy")
    _right_rows = 0

    def add(self, outputs: Array, labels: Array) -> None:
        for pair in _pieces(outputs, labels, max(self.count, BLOCK_VALUES)):
            found, wanted = (rows.reshape(-1, self.count) > 0.5 for rows in pair)
            self.actual += wanted.sum(0)
            self.predicted += found.sum(0)
            self.right += (found & wanted).sum(0)
            self._right_rows += int((found == wanted).all(1).sum())
            self.rows += len(wanted)

    def values(self) -> tuple[float, ...]:
        balanced = round(fsum(map(self._balanced, range(self.count))) / self.count, DIGITS)
        return self._right_rows / self.rows, balanced

    def _balanced(self, number: int) -> float:
        """The mean of the recalls of a class's presence and its absence, where these occur."""
        present, right = self.actual.item(number), self.right.item(number)
        absent, false_alarms = self.rows - present, self.predicted.item(number) - right
        pairs = (right, present), (absent - false_alarms, absent)
        recalls = [found / total for found, total in pairs if total]
        return sum(recalls) / len(recalls)


class Tokens:
    """Counts the tokens that a language model predicts rightly. It keeps nothing for each class."""

    names: tuple[str, ...] = ("accuracy",)

    def __init__(self) -> None:
        self._right = self._scored = 0

    def add(self, outputs: Array, labels: Array) -> None:
        for found, wanted in _scored_classes(outputs, labels):
            self._right += int(np.count_nonzero(found == wanted))
            self._scored += wanted.size

    def values(self) -> tuple[float, ...]:
        return (self._right / self._scored,)


Tally = Errors | Classes | Tokens


def tally_for(port: Port) -> Tally:
    if port.is_per_token:
        return Tokens()
    if not port.has_classes:
        return Errors()
    has_one_class = port.function == "softmax" or port.shape.width == 1
    return (Classes if has_one_class else Tags)(port.class_count)


def _scored_classes(outputs: Array, labels: Array) -> Iterator[tuple[Numbers, Numbers]]:
    """The predicted and the actual ones. Both arrays have class numbers, or both probabilities."""
    width = labels.shape[-1]
    for pair in _pieces(outputs, labels, max(width, min(BLOCK_VALUES, PIECE_ROWS * width))):
        found, wanted = map(_class_numbers, pair)
        is_scored = wanted != UNSCORED
        yield found[is_scored], wanted[is_scored]


def _class_numbers(rows: Array) -> Numbers:
    if rows.dtype.kind == "i":
        return rows.astype(np.intp).ravel()
    if rows.shape[-1] == 1:  # a single sigmoid
        return (rows > 0.5).astype(np.intp).ravel()
    return np.ravel(rows.argmax(-1))


def _pieces(outputs: Array, labels: Array, most: int) -> Iterator[tuple[Array, Array]]:
    return zip(pieces_of(outputs, most), pieces_of(labels, most), strict=True)


def _share(part: int, whole: int) -> float:
    return part / whole if whole else float("nan")
