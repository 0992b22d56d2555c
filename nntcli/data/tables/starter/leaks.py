"""Detects columns that leak the label: row indexes, and copies of the label."""

import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nntcli.data.counts import words_of
from nntcli.data.preparation import Feature
from nntcli.data.tables.source import Source

MIN_ROWS = 10  # with fewer, cells may all differ, or match the label, by chance
MIN_AGREEMENT = 0.98  # between each class and its copy, which may have a few typing errors
MAX_CLASSES = 1000
MAX_CHANCE = 1e-6  # that a column looks like a leak by accident
MAX_SHARE_OF_CHANGES = 0.1  # of a label that follows the time, beside one in a random order

_WRITTEN_INDEX = re.compile(r"(?i)unnamed: ?[\d.]+|\.\.\.\d+|level_0")  # by pandas and R
_INDEX_NAME = re.compile(
    r"(?i)row|#|((row|s|sr|sl|serial)[ _.]{0,2})?(index|idx|names?|num(ber)?|no\.?)"
)
_NUMBERING_NAME = re.compile(r"X|(?i:.*id)|.*(No|Nr|[ _]no|[ _]nr)\.?")  # R reads an index as X
_TIME_WORDS = {"year", "time", "timestamp", "age"}

Values = NDArray[np.float64]


class Sampled(NamedTuple):
    """A column's values in a sample of rows. NaN is missing, and a category is its number."""

    feature: Feature
    values: Values


def is_row_index(values: Values, source: Source, position: int) -> bool:
    """Whether the column numbers the rows, perhaps shuffled or with some rows removed.

    Such a column leaks the label if the table was once sorted by it.
    """
    name, numbers = source.layout.names[position], values[~np.isnan(values)]
    if 2 * len(numbers) <= len(values) or (numbers % 1).any() or words_of(name) & _TIME_WORDS:
        return False
    distinct, steps = np.unique(numbers), np.diff(numbers)
    is_unnamed = position == 0 and source.layout.starts_unnamed
    is_counting = position == 0 and len(numbers) >= MIN_ROWS and (steps == 1).mean() > 0.9
    if is_unnamed or is_counting or _WRITTEN_INDEX.fullmatch(name):
        return 3 * len(distinct) >= len(numbers)  # concatenated tables repeat their indexes
    if _INDEX_NAME.fullmatch(name):
        return len(distinct) >= 0.9 * len(numbers)
    if len(distinct) < len(numbers) or len(numbers) < MIN_ROWS:
        return False
    if _NUMBERING_NAME.fullmatch(name) and (steps > 0).all():
        return True
    # The chance that n random draws from a span all differ is about exp(-n^2 / (2 span)).
    return bool(len(numbers) ** 2 >= 10 * (distinct[-1] - distinct[0] + 1))


def is_copy(column: Sampled, label: Sampled) -> bool:
    """Whether the column is the label with other names or units, or indicates one class.

    So is a column that is filled for only one class, such as the date of a cancellation.
    """
    is_filled, is_labelled = ~np.isnan(column.values), ~np.isnan(label.values)
    if _is_filled_for_one_class(is_filled[is_labelled], label.values[is_labelled]):
        return True
    has_both = is_filled & is_labelled
    x, y = column.values[has_both], label.values[has_both]
    if len(y) < MIN_ROWS or x.min() == x.max() or y.min() == y.max():
        return False
    if _is_relabelling(x, y) or _is_class_indicator(column.feature.name, x, y, label.feature):
        return True
    if column.feature.categories or label.feature.categories:
        return False
    return _is_unit_conversion(x, y) or _is_logarithm(x, y) or _is_logarithm(y, x)


def orders_the_label(times: Values, label: Values) -> bool:
    """Whether the label hardly changes from one time to the next, as in recorded sessions.

    A model would then learn when each class was recorded, and validation would not show it.
    """
    has_both = ~(np.isnan(times) | np.isnan(label))
    times, label = times[has_both], label[has_both]
    # Rows of equal times are shuffled, since the file may be sorted by its label.
    order = np.lexsort((np.random.default_rng(0).random(len(times)), times))
    changes = np.count_nonzero(np.diff(label[order]))
    counts = np.unique(label, return_counts=True)[1]
    changes_by_chance = len(label) - (counts @ counts) / max(len(label), 1)
    return bool(changes < MAX_SHARE_OF_CHANGES * changes_by_chance)


def _is_filled_for_one_class(is_filled: NDArray[np.bool_], y: Values) -> bool:
    if is_filled.all() or not is_filled.any():
        return False
    if _is_relabelling(is_filled.astype(np.float64), y):
        return True
    classes, filled = np.unique(y[is_filled]), np.count_nonzero(is_filled)
    return len(classes) == 1 and bool(np.mean(y == classes[0]) ** filled < MAX_CHANCE)


def _is_relabelling(x: Values, y: Values) -> bool:
    """Whether the distinct values of x and of y correspond one to one in nearly every row."""
    if (count := len(np.unique(x))) > min(len(x) - MIN_ROWS, MAX_CLASSES):
        return False
    classes, rows = np.unique(y, return_inverse=True)
    if len(classes) != count:
        return False
    pairs = rows * count + np.unique(x, return_inverse=True)[1]
    table = np.bincount(pairs, minlength=count**2).reshape(count, count)
    agrees = table.max(axis=1) >= MIN_AGREEMENT * table.sum(axis=1)
    return bool(agrees.all()) and len(set(table.argmax(axis=1))) == count


def _is_class_indicator(name: str, x: Values, y: Values, label: Feature) -> bool:
    """Whether x is the one-hot column of one class of the label.

    A real feature may separate a class just as well, so x must also be named after the class.
    """
    is_set = x == x.max()
    classes = np.unique(y[is_set])
    if not label.categories or len(classes) != 1 or not 0 <= classes[0] < len(label.categories):
        return False
    is_named = label.categories[int(classes[0])].casefold() in name.casefold()
    return is_named and bool(((y == classes[0]) == is_set).all() and (x[~is_set] == x.min()).all())


def _is_unit_conversion(x: Values, y: Values) -> bool:
    return _are_correlated(x, y) and _is_rounded_line(x, y, _rounding_step(x), _rounding_step(y))


def _is_logarithm(x: Values, y: Values) -> bool:
    """Whether x is a logarithm of y, to any base."""
    if y.min() <= 0 or not _are_correlated(x, logarithm := np.log(y)):
        return False
    return _is_rounded_line(x, logarithm, _rounding_step(x), _rounding_step(y) / y)


def _are_correlated(x: Values, y: Values) -> bool:
    x, y = x - x.mean(), y - y.mean()
    x, y = x / abs(x).max(), y / abs(y).max()
    return bool((x @ y) ** 2 >= 0.99 * (x @ x) * (y @ y))


def _is_rounded_line(x: Values, y: Values, x_step: float, y_step: Values | float) -> bool:
    """Whether y = a x + b, apart from the rounding of x, y or both to their steps.

    Rounding errors are spread evenly over half a step on each side. The noise of a real measurement
    is either too small for that, or sometimes too large.
    """
    x, y = x - x.mean(), y - y.mean()
    slope = (x @ y) / (x @ x)
    errors = abs(y - slope * x)
    if (errors <= 1e-6 * y.std()).all():
        return True
    of_x, of_y = abs(slope) * x_step, y_step
    for first, second in ((of_x, 0), (0, of_y), (of_x, of_y)):
        expected_variance = np.mean(np.square(first) + np.square(second)) / 12
        steps = np.add(first, second)
        # Allow 0.6 steps rather than 0.5, since the line is fitted to the rounded values.
        is_bounded = (errors <= 0.6 * np.maximum(steps, np.mean(steps))).all()
        if is_bounded and np.mean(errors**2) >= 0.6 * expected_variance:
            return True
    return False


def _rounding_step(values: Values) -> float:
    """Returns the power of 10 that the values were rounded to, or 0 if there is none."""
    for place in (10.0**power for power in range(3, -7, -1)):
        if (abs(values / place - np.round(values / place)) < 1e-3).all() and place < values.std():
            return place
    return 0.0
