"""Whether stored samples fit a model. Every value is checked before a kernel sees it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nntcli.config.values import Shape
from nntcli.data.stored import UINT8, StoredArray
from nntcli.errors import InputError


class Port(NamedTuple):
    """An input or a label of the model."""

    layer: str
    shape: Shape
    activation: str = "none"  # that a cross entropy applies to what the label is compared with


def fit_input(array: StoredArray, port: Port, may_be_one_sample: bool = False) -> StoredArray:
    if not _fits(array.shape, port.shape):
        whole = (array.count, *array.shape)
        if not (may_be_one_sample and _fits(whole, port.shape)):
            raise _misfit(array, port, "takes")
        array = replace(array, count=1, shape=whole, record_bytes=array.count * array.record_bytes)
    _check_finite(array)
    return array


def fit_label(array: StoredArray, port: Port) -> StoredArray:
    """Labels have the output's shape, or are class numbers: one for each row along W."""
    shape = port.shape
    classes = shape.width if shape.width > 1 else shape.size
    if _fits(array.shape, shape):
        _check_finite(array)
        _check_probabilities(array, port)
    elif array.size * classes == shape.size:
        cause = f"is not a class of [{port.layer}], which has {classes}"
        hint = f"Number the classes from 0 to {classes - 1}, or give that layer more units."
        _refuse_any(array, lambda y: ~((y >= 0) & (y < classes) & (y == np.floor(y))), cause, hint)
    else:
        raise _misfit(array, port, "outputs")
    return array


def _fits(stored: tuple[int, ...], wanted: Shape) -> bool:
    """Equal but for axes of size 1; or as many values, if either side is flat."""
    have, want = ([size for size in shape if size != 1] for shape in (stored, wanted))
    return have == want or (min(len(have), len(want)) == 1 and np.prod(have) == wanted.size)


def _misfit(array: StoredArray, port: Port, verb: str) -> InputError:
    channels, height, width = port.shape
    hint = "The first axis must count the samples."
    if array.shape == (height, width, channels):
        hint = "Put the channels first: array.transpose(0, 3, 1, 2)."
    cause = f"a sample has the shape {array.shape}, but [{port.layer}] {verb} {port.shape}"
    return InputError(array.name, cause, hint)


def _check_finite(array: StoredArray) -> None:
    if array.dtype != UINT8:
        _refuse_any(
            array, lambda x: ~np.isfinite(x), "is not a finite float32", "Fix or drop the row."
        )


def _check_probabilities(array: StoredArray, port: Port) -> None:
    if port.activation == "none":
        return
    cause = f"is outside 0 to 1, so the {port.activation} of [{port.layer}] cannot learn it"
    hint = "Give that layer a unit for each class, or use `loss = mse` for other numbers."
    _refuse_any(array, lambda y: (y < 0) | (y > 1.001), cause, hint)
    for first, chunk in array.chunks() if port.activation == "softmax" else ():
        sums = chunk.reshape(len(chunk), -1, port.shape.width).sum(axis=2, dtype=np.float64)
        for row, position in np.argwhere(abs(sums - 1) > 0.02)[:1]:
            raise InputError(
                f"{array.name}, row {first + row + 1}",
                f"the label adds up to {sums[row, position]:g}, but a softmax's adds up to 1",
                "Make it one-hot, or use sigmoid if a sample can have several classes.",
            )


def _refuse_any(
    array: StoredArray, is_bad: Callable[[NDArray[Any]], NDArray[np.bool_]], cause: str, hint: str
) -> None:
    for first, chunk in array.chunks():
        if (bad := is_bad(chunk)).any():
            row, column = divmod(int(bad.argmax()), array.size)
            where = f"{array.name}, row {first + row + 1}"
            raise InputError(where, f"the value {chunk[row, column]:g} {cause}", hint)
