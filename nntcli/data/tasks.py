"""What a data file asks of a model: its input, its target, and the keys that read it."""

import re
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from statistics import median_low
from typing import Any, NamedTuple

import numpy as np

from nntcli import system
from nntcli.config.values import Shape
from nntcli.data.checks import check_values
from nntcli.data.kinds import kind_of
from nntcli.data.listener import Listener
from nntcli.data.pictures import FOLDERS_HINT, sample_paths, survey
from nntcli.data.preparation import encoded_width
from nntcli.data.readers import open_archive
from nntcli.data.statistics import Moments
from nntcli.data.stored import StoredArray
from nntcli.data.table.description import MOST_NUMBERED_CLASSES, ColumnFacts, describe_table
from nntcli.errors import InputError

MOST_CATEGORIES = 100
MOST_SIDE = 64
SAMPLED_PICTURES = 20


class Target(NamedTuple):
    size: int  # the classes, or the numbers to predict
    has_classes: bool = True
    mean: float = 0.0
    std: float = 1.0


class Task(NamedTuple):
    samples: int
    shape: Shape
    target: Target
    keys: dict[str, Any]  # of the training set
    roles: dict[str, str]  # of a table's columns, or of the folders or arrays


def find_task(path: Path, label: str | None, listener: Listener) -> Task:
    kind = kind_of(path)
    if not path.exists():
        raise InputError(path, "there is no such file or folder")
    if kind == "table":
        return _of_table(path, label, listener)
    if label:
        raise InputError("--label", f"it names a table's column, and {path} is no table")
    if kind == "pictures":
        return _of_pictures(path)
    if kind == "archive":
        return _of_archive(path)
    hint = "Give a table (.csv, .tsv, .txt), a folder of pictures for each class, or an .npz."
    raise InputError(path, "this file does not tell its inputs from its labels", hint)


def _of_table(path: Path, label_name: str | None, listener: Listener) -> Task:
    columns, rows, label, classes, numbers_are_names = describe_table(path, label_name, listener)
    if label.problem:
        raise InputError("", label.problem)
    if label.is_identifier or label.distinct < 2 or not (classes or label.is_numeric):
        cause = f"the column '{label.name}' holds neither classes nor numbers to predict"
        raise InputError(path, cause, "Name the one to predict with --label.")
    reasons = {each.name: _why_left_out(each, rows) for each in columns if each.name != label.name}
    inputs = [each for each in columns if reasons.get(each.name) == ""]
    if not inputs:
        raise InputError(path, "no column is left to predict from")
    # A list in a model file cannot hold every name.
    names = {
        c.name: str(n) if re.search(r"[,\[\]]|^\d*$", c.name) else c.name
        for n, c in enumerate(columns, 1)
    }
    missing = "drop" if label.empty else "median" if any(each.empty for each in inputs) else None
    keys = {
        "label": names[label.name],
        "categories": names[label.name] if numbers_are_names else None,
        "ignore": [names[name] for name, reason in reasons.items() if reason],
        "missing": missing,
    }
    roles = {name: f"left out: {reason}" for name, reason in reasons.items()}
    roles |= {each.name: _input_role(each) for each in inputs}
    roles[label.name] = f"label: {len(classes)} classes" if classes else "label: a number"
    return Task(
        rows,
        Shape(1, 1, sum(encoded_width(each.categories) for each in inputs)),
        Target(len(classes)) if classes else Target(1, False, label.mean, label.std),
        {key: value for key, value in keys.items() if value},
        {each.name: roles[each.name] for each in columns},
    )


def _why_left_out(column: ColumnFacts, rows: int) -> str:
    has_many = not column.is_numeric and column.distinct > min(MOST_CATEGORIES, max(rows // 3, 4))
    reasons = {
        "an identifier": column.is_identifier,
        "a date or a time": column.is_date,
        "always the same": column.distinct < 2,
        "too many different texts": has_many,
        "mostly empty": column.empty > rows / 2,
        column.problem: bool(column.problem),
    }
    return next((reason for reason, applies in reasons.items() if applies), "")


def _input_role(column: ColumnFacts) -> str:
    kind = f"{len(column.categories)} categories" if column.categories else "a number"
    return f"input: {kind}" + f", {column.empty:,} empty" * bool(column.empty)


def _of_pictures(path: Path) -> Task:
    def shapes() -> list[Shape]:
        from nntcli.data.picture_files import describe

        every = max(found.total // SAMPLED_PICTURES, 1)
        return list(map(describe, islice(sample_paths(path), 0, None, every)))

    if len((found := survey(path, labelled=True)).classes) < 2:
        raise InputError(path, "there is only one class", FOLDERS_HINT)
    channels, heights, widths = zip(*system.run_in_child(shapes), strict=True)
    sides = median_low(heights), median_low(widths)
    height, width = (max(round(side * min(MOST_SIDE / max(sides), 1)), 1) for side in sides)
    roles = {name: f"class: {count:,} pictures" for name, count in found.classes.items()}
    return Task(found.total, Shape(max(channels), height, width), Target(len(roles)), {}, roles)


def _of_archive(path: Path) -> Task:
    with ExitStack() as files:
        x, y = open_archive(path, [["x"], ["y"]], files)
        if len(x.shape) > 3 or (len(x.shape) == 3 and x.shape[0] > 4 >= x.shape[2]):
            hint = "It can be C:H:W, H:W or W; put a picture's channels first."
            raise InputError(x.name, f"a sample has the shape {x.shape}", hint)
        target = _target_of(y)
    label = f"label: {target.size} {'classes' if target.has_classes else 'number(s)'}"
    shape = Shape.of(x.shape)
    return Task(x.count, shape, target, {}, {"x": f"input: {shape}", "y": label})


def _target_of(y: StoredArray) -> Target:
    check_values(y)
    moments, is_one_hot, are_numbers, largest = Moments(), y.size > 1, y.size == 1, 0.0
    for _, chunk in y.chunks():
        moments.add(chunk[:, None])
        is_one_hot &= bool(((chunk == 0) | (chunk == 1)).all() and (chunk.sum(axis=1) == 1).all())
        are_numbers &= bool(((chunk >= 0) & (chunk == np.floor(chunk, dtype=float))).all())
        largest = max(largest, float(chunk.max()))
    most = y.count / 3 if y.dtype.kind in "biu" else min(MOST_NUMBERED_CLASSES, y.count / 3)
    if is_one_hot or (are_numbers and 1 <= largest < most):
        return Target(y.size if is_one_hot else int(largest) + 1)
    return Target(y.size, False, float(moments.mean[0]), float(moments.std[0]))
