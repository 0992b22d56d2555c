"""Checks that stored samples fit a model. Every value is checked before a kernel sees it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nntcli.config.values import Shape
from nntcli.data.ports import Port
from nntcli.data.stored import StoredArray
from nntcli.errors import InputError
from nntcli.ops.gather import EXACT_INDICES
from nntcli.ops.loss import UNSCORED
from nntcli.wording import listed

FLATTEN_HINT = (
    "A dense layer works on each row of its input. For one result from a whole sample, "
    "put a `flatten` layer before the first dense one."
)

LARGEST_PROBABILITY = 1.001  # a label may have been rounded
SUM_TOLERANCE = 0.02  # how far from 1 the sum of a softmax's label may be


def fit_input(array: StoredArray, port: Port) -> StoredArray:
    if not fits(array.shape, port.shape):
        raise _shape_error(array, port, "takes")
    check_values(array, port.limits)
    return array


def check_values(array: StoredArray, limits: NDArray[np.float64] | None = None) -> None:
    """Refuses values that are not finite, and indices beyond their `Port.limits`."""
    is_mask = np.False_ if limits is None else np.isinf(limits)
    if array.dtype.kind == "f":
        cause, hint = "is not a finite float32", "Fix or drop the row."
        _refuse_any(array, partial(_is_not_finite, is_mask), cause, hint)
    if limits is None:
        return
    for limit in sorted(set(limits[np.isfinite(limits)])):  # np.unique would import 1 MiB more
        is_index = limits == limit
        cause = f"is not an index from 0 to {limit - 1:.0f}"
        hint = "Fix the row, or raise 'in_dim'."
        if limit == EXACT_INDICES:
            hint += (
                " An input that also holds other values, or that layers compute with, is float32,"
                " which cannot tell larger indices apart."
            )
        _refuse_any(array, partial(_is_out_of_range, is_index, limit), cause, hint)


def _is_not_finite(is_mask: NDArray[np.bool_] | np.bool_, x: NDArray[Any]) -> NDArray[np.bool_]:
    """A mask may hold negative infinity."""
    with np.errstate(over="ignore"):
        return ~(np.isfinite(x.astype(np.float32, copy=False)) | (is_mask & (x < 0)))


def _is_out_of_range(
    is_index: NDArray[np.bool_], limit: float, x: NDArray[Any]
) -> NDArray[np.bool_]:
    return is_index & ((x < 0) | (x >= limit))


def fit_label(array: StoredArray, port: Port) -> StoredArray:
    """Labels have the output's shape, or are class numbers: one for each row along W."""
    if fits(array.shape, port.shape):
        check_values(array)
        _check_probabilities(array, port)
    elif array.size == port.compact_size and port.takes_classes:
        _check_class_numbers(array, port)
    else:
        raise _shape_error(array, port, "outputs")
    return array


def is_not_a_class(port: Port, labels: NDArray[Any]) -> NDArray[np.bool_]:
    is_class = (labels >= 0) & (labels < port.shape.width)
    if labels.dtype.kind == "f":
        is_class &= labels == np.floor(labels)
    if port.takes_integers:
        is_class |= labels == UNSCORED
    return ~is_class


def class_number_problem(port: Port) -> tuple[str, str]:
    """The cause and the hint for a label that `is_not_a_class`."""
    classes = port.shape.width
    cause = f"is not a class of [{port.layer}], which has {classes}"
    hint = f"Number the classes from 0 to {classes - 1}, or give that layer more units."
    if port.takes_integers:
        hint += f" A position that is not to be scored has the label {UNSCORED}."
    return cause, hint


def _check_class_numbers(array: StoredArray, port: Port) -> None:
    cause, hint = class_number_problem(port)
    if array.lines:
        hint += " To take the numbers as names, list the column in 'categories'."
    _refuse_any(array, partial(is_not_a_class, port), cause, hint)


def check_class_names(names: Sequence[str], port: Port, where: object) -> None:
    shown = listed(names, 10)
    if not port.takes_classes:
        cause = f"the labels are classes ({shown}), but [{port.layer}] outputs plain numbers"
        hint = "Give it `activation = softmax`, with `loss = cross`."
        raise InputError(where, cause, port.unread_hint or hint)
    if len(names) < 2:
        raise InputError(where, f"there is only one class, {shown}")
    if len(names) != port.class_count:
        cause = f"there are {len(names)} classes ({shown}), but [{port.layer}] outputs {port.shape}"
        raise InputError(where, cause, f"Give it `unit = {len(names)}`.")


def fits(stored: tuple[int, ...], wanted: Shape) -> bool:
    """Whether the shapes are equal but for axes of size 1, or one is the other flattened."""
    have, want = ([size for size in shape if size != 1] for shape in (stored, wanted))
    return have == want or (min(len(have), len(want)) == 1 and np.prod(have) == wanted.size)


def is_channels_last(stored: tuple[int, ...], wanted: Shape) -> bool:
    """Whether samples are H:W:C, of any height and width, as Keras and Pillow hold pictures."""
    if len(stored) != 3 or stored == wanted or fits(stored, wanted):
        return False
    return stored == (*wanted[1:], wanted.channels) or stored[2] == wanted.channels != stored[0]


def _shape_error(array: StoredArray, port: Port, verb: str) -> InputError:
    width = port.shape.width
    hint = "The first axis must count the samples."
    if verb == "outputs" and array.size in (1, width) and port.shape.size > width:
        hint = FLATTEN_HINT
    elif verb == "outputs" and not port.has_classes:
        hint = "Class numbers need a softmax output; other labels need a value for each unit."
    cause = f"a sample has the shape {array.shape}, but [{port.layer}] {verb} {port.shape}"
    return InputError(array.name, cause, port.unread_hint or hint)


def _check_probabilities(array: StoredArray, port: Port) -> None:
    if not port.is_probability:
        return
    cause = f"is outside 0 to 1, but [{port.layer}] outputs probabilities"
    hint = "Give it a unit for each class; raw records hold one-hot labels. Other numbers need mse."
    if array.lines:
        hint = "Other numbers need mse. If they name classes, list the column in 'categories'."
    _refuse_any(array, lambda y: (y < 0) | (y > LARGEST_PROBABILITY), cause, hint)
    if port.function != "softmax":
        return
    for first, chunk in array.chunks():
        sums = chunk.reshape(len(chunk), -1, port.shape.width).sum(axis=2, dtype=np.float64)
        if (is_bad := abs(sums - 1) > SUM_TOLERANCE).any():
            row, position = np.argwhere(is_bad)[0]
            raise InputError(
                array.place(first + row),
                f"the label adds up to {sums[row, position]:g}, but a softmax's adds up to 1",
                "Make it one-hot, or use sigmoid if a sample can have several classes.",
            )


def _refuse_any(
    array: StoredArray, is_bad: Callable[[NDArray[Any]], NDArray[np.bool_]], cause: str, hint: str
) -> None:
    for first, chunk in array.chunks():
        if (bad := is_bad(chunk)).any():
            row, column = divmod(int(bad.argmax()), array.size)
            where = array.place(first + row, column)
            value = str(chunk[row, column]).removesuffix(".0")
            raise InputError(where, f"the value {value} {cause}", hint)
