"""Measures the centre and the spread of the training rows, for `standardize`."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nntcli.data.cache import decoded
from nntcli.data.dataset import Dataset
from nntcli.data.ports import Port
from nntcli.data.sampling import Select, sample_columns
from nntcli.data.scaling import Scale
from nntcli.data.stored import UINT8, Rows, StoredArray
from nntcli.errors import InputError

MAX_COLUMNS = 2**14
FAR_APART = 10  # standard deviations
ROUNDING = 4 * np.finfo(np.float64).eps  # a deviation below this share of the mean is rounding


def measure_array(
    array: StoredArray, rows: Rows, port: Port, is_robust: bool, files: ExitStack
) -> Scale | None:
    """A short flat sample gets a scale for each column, and most others one for each channel.

    Only the former can be robust. The values of a channel, such as pixels, have no far outliers.
    """
    is_number = np.isnan(port.limits) if port.limits is not None else np.True_
    if port.shape.size == port.shape.width <= MAX_COLUMNS:
        is_scaled = np.resize(is_number, port.shape.size)
        if not is_robust:
            return measure_columns(array, rows, is_scaled, files)

        def select(chunk: NDArray[Any]) -> NDArray[np.float64]:
            return chunk.reshape(-1, array.size)[:, is_scaled].astype(np.float64)

        return measure_robustly(array, rows, is_scaled, select, array.exact_checksum, files)
    if not is_number.any():
        return None
    if not is_number.all():
        cause = f"'standardize' would change values that [{port.layer}] uses as indices"
        raise InputError(array.name, cause, "Give the other values an input of their own.")
    channels, _, width = port.shape
    if channels == 1 and width <= MAX_COLUMNS and array.dtype != UINT8:
        # If the columns' means lie far apart, this is a sequence of features and not a picture.
        mean, std = _measure(array, rows, (width, 1), files)
        if max(mean) - min(mean) > FAR_APART * max(std):
            return Scale(1.0, mean, std, "column")
    return Scale(1.0, *_measure(array, rows, (channels, array.size // channels), files))


def measure_labels(dataset: Dataset, ports: Sequence[Port], files: ExitStack) -> dict[str, Scale]:
    """Measures each unit of each head that may be trained on standardized labels."""
    scales = {}
    for column, port in zip(dataset.labels, ports, strict=False):  # a language model has none
        if not (port.head and port.head.may_standardize):
            continue
        channels, _, width = port.shape
        if port.head.units == "column" and width <= MAX_COLUMNS:
            moments = _measure(column.array, dataset.rows, (width, 1), files)
            scales[port.head.layer] = Scale(1.0, *moments, "column")
        else:
            shape = channels, port.shape.size // channels
            scales[port.head.layer] = Scale(
                1.0, *_measure(column.array, dataset.rows, shape, files)
            )
    return scales


def measure_columns(
    array: StoredArray, rows: Rows, is_number: NDArray[np.bool_], files: ExitStack
) -> Scale | None:
    """Columns of indices or of one-hot categories are left unscaled."""
    if not is_number.any():
        return None
    mean, std = _measure(array, rows, (len(is_number), 1), files)
    mean, std = np.where(is_number, [mean, std], [[0], [1]]).tolist()
    return Scale(1.0, mean, std, "column")


def measure_robustly(
    array: StoredArray,
    rows: Rows,
    is_number: NDArray[np.bool_],
    select: Select,
    key: object,
    files: ExitStack,
) -> Scale | None:
    """Scales each number by its median and its interquartile range.

    `select` gives the values that `is_number` marks, with NaN for missing ones, and `key` holds all
    that those depend on.
    """
    if not is_number.any():
        return None
    key = "quartiles", key, rows_key(rows), is_number.tobytes()
    centres, spreads = np.zeros(len(is_number)), np.ones(len(is_number))
    measured = decoded(key, lambda file: _medians_and_spreads(array, rows, select), files)
    centres[is_number], spreads[is_number] = measured.notes
    return Scale(1.0, centres.tolist(), spreads.tolist(), "column")


def _medians_and_spreads(array: StoredArray, rows: Rows, select: Select) -> list[list[float]]:
    """Where the quartiles are equal, the spread is the median distance of the other values.

    Those come from a sample. If it has no other values the spread is half the range of all rows,
    and for a constant it is 1.
    """
    lowest, highest = np.nan_to_num(value_range(map(select, array.chunks_at(rows))))
    quartiles, distances = [], []
    for column, fallback in zip(sample_columns(array, rows, select), lowest, strict=True):
        values = column[~np.isnan(column)]
        quartiles.append(np.quantile(values if len(values) else [fallback], [0.25, 0.5, 0.75]))
        median = quartiles[-1][1]
        others = values[values != median]
        distances.append(np.median(abs(others - median)) if len(others) else 0)
    lower, medians, upper = np.transpose(quartiles)
    spreads = np.ones(len(medians))
    for better in ((highest - lowest) / 2, np.array(distances), upper - lower):
        spreads = np.where(better > ROUNDING * abs(medians), better, spreads)
    return [medians.tolist(), spreads.tolist()]


def value_range(chunks: Iterable[NDArray[np.float64]]) -> NDArray[np.float64]:
    """Returns [2, columns]: each column's lowest and highest value, or NaN if it has none."""
    lowest = highest = np.array(np.nan)
    for chunk in chunks:
        lowest = np.fmin(lowest, np.fmin.reduce(chunk, initial=np.nan))
        highest = np.fmax(highest, np.fmax.reduce(chunk, initial=np.nan))
    return np.array([lowest, highest])


def rows_key(rows: Rows) -> object:
    return rows if isinstance(rows, range) else rows.checksum


def _measure(
    array: StoredArray, rows: Rows, shape: tuple[int, int], files: ExitStack
) -> tuple[list[float], list[float]]:
    """The mean and deviation of each row of a sample with that shape. The result is cached."""
    key = "moments", array.exact_checksum, rows_key(rows), shape
    mean, std = decoded(key, lambda file: _moments(array.chunks_at(rows), shape), files).notes
    return mean, std


def _moments(chunks: Iterator[NDArray[Any]], shape: tuple[int, int]) -> list[list[float]]:
    moments = Moments(shape[0])
    for chunk in chunks:
        moments.add(chunk.reshape(-1, *shape))
    return [moments.mean.tolist(), moments.std.tolist()]


class Moments:
    """A running mean and variance. Chan's formula keeps them accurate even with a large mean."""

    def __init__(self, size: int = 1) -> None:
        self._count = 0
        self._origin, self._mean, self._squares = np.zeros((3, size))

    @np.errstate(invalid="ignore")  # a mask holds infinities
    def add(self, chunk: NDArray[Any]) -> None:
        """The chunk is [any, size, any], and is reduced along its first and last axes."""
        if not (added := len(chunk) * chunk.shape[2]):
            return
        if not (count := self._count):
            # Subtracting the first value makes the deviation of a constant exactly zero.
            self._origin[:] = chunk[0, :, 0]
        values = chunk - self._origin[:, None]
        step = values.mean(axis=(0, 2)) - self._mean
        self._squares += added * (values.var(axis=(0, 2)) + step**2 * count / (count + added))
        self._count += added
        self._mean += step * (added / self._count)

    @property
    @np.errstate(invalid="ignore")
    def mean(self) -> NDArray[np.float64]:
        return np.add(self._origin, self._mean, dtype=np.float64)

    @property
    def std(self) -> NDArray[np.float64]:
        """It is 1 for a constant, which can then be divided by."""
        std = np.sqrt(self._squares / max(self._count, 1))
        return np.where(std > ROUNDING * abs(self.mean), std, 1)
