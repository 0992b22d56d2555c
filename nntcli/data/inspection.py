"""Finds out for `init` what to learn from a table, a folder of pictures or sounds, or an .npz."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from statistics import median_low

import numpy as np

from nntcli import system
from nntcli.config.data_sets import DataKeys
from nntcli.config.source import DATA_SECTIONS
from nntcli.config.values import Shape
from nntcli.data.arrays.readers import array_names, names_in_archive, open_archive
from nntcli.data.checks import check_values
from nntcli.data.counts import MAX_NUMBERED_CLASSES, Trend, are_counts
from nntcli.data.folders import (
    PICTURES,
    SOUNDS,
    Medium,
    sample_paths,
    set_folders,
    survey,
    unwrapped,
)
from nntcli.data.kinds import MEDIA_KINDS, TEXTUAL_KINDS, kind_of
from nntcli.data.listener import Listener
from nntcli.data.sound.clips import Clips
from nntcli.data.stored import StoredArray
from nntcli.data.tables.parsing import MAX_CATEGORIES
from nntcli.data.tables.starter.roles import table_task
from nntcli.data.task import Target, Task, TaskKind
from nntcli.errors import InputError, KeyHint

MAX_SIDE = 64
MAX_CHANNELS = 4  # of a picture
SAMPLED_PICTURES, SAMPLED_SOUNDS = 20, 1000
SAMPLED_VALUES = 2**20
SAMPLED_LINES = 200
THREE_WORDS = re.compile(r"\b[^\W\d]+ [^\W\d]+ [^\W\d]+\b")

FROM_HINT = (
    "To learn from text, name a model to start from, such as --from "
    "HuggingFaceTB/SmolLM2-135M-Instruct to answer chats, --from "
    "HuggingFaceTB/SmolLM2-135M to continue plain text, or --from "
    "sentence-transformers/all-MiniLM-L6-v2 to classify it."
)


def find_task(keys: DataKeys, task_kind: TaskKind | None, listener: Listener) -> Task:
    path, kind = keys.path, kind_of(keys.path, keys.type)
    if not path.exists():
        raise InputError(path, "there is no such file or folder")
    if kind == "table":
        return _table_task(keys, task_kind, listener)
    if kind in TEXTUAL_KINDS:
        raise InputError(path, "this is text, which needs a pretrained model", FROM_HINT)
    if keys.label:
        raise InputError("--label", f"it names a table's column, and {path} is no table")
    if task_kind == "anomaly":
        raise InputError("--task", f"anomalies are found in tables, and {path} is none")
    if task_kind == "forecast" or (task_kind == "regression" and kind in MEDIA_KINDS):
        hint = (
            "Leave out --task." if kind in MEDIA_KINDS else "Give a table with a row for each time."
        )
        raise InputError("--task", f"{path} has no labels for a {task_kind}", hint)
    if kind in MEDIA_KINDS and not path.is_dir():
        hint = "Give the folder that has a folder of them for each class."
        raise InputError(path, f"this is only one of the {kind}", hint)
    if kind == "pictures":
        return _picture_task(path, listener)
    if kind == "sounds":
        return _sound_task(path, listener)
    if kind == "archive":
        return _archive_task(path, task_kind)
    key_hint = KeyHint(
        "Give a table, a folder of pictures or sounds for each class, or an .npz. "
        "If it is a table, use {}.",
        ("type", "table"),
    )
    raise InputError(path, "this file does not tell its inputs from its labels", key_hint)


def _table_task(keys: DataKeys, task_kind: TaskKind | None, listener: Listener) -> Task:
    try:
        return table_task(keys.path, keys, task_kind, listener)
    except InputError as error:
        if not (keys.path.is_file() and _holds_sentences(keys)):
            raise
        hint = error.key_hint.as_options("train_set") if error.key_hint else error.hint
        raise InputError(error.where, error.cause, f"{hint} {FROM_HINT}".lstrip()) from None


def _holds_sentences(keys: DataKeys) -> bool:
    """Whether many of the file's first lines have three words in a row, as headings may not."""
    from nntcli.data.text.tables import first_lines

    lines = first_lines(keys.path, keys.encoding, SAMPLED_LINES)
    return 4 * sum(bool(THREE_WORDS.search(line)) for line in lines) > len(lines)


def _picture_task(path: Path, listener: Listener) -> Task:
    task = _folder_task(path, PICTURES, listener)

    def shapes() -> list[Shape]:
        from nntcli.data.pictures.decoding import describe

        return list(map(describe, _some_paths(task, PICTURES, SAMPLED_PICTURES)))

    channels, heights, widths = zip(*system.run_in_child(shapes), strict=True)
    sides = median_low(heights), median_low(widths)
    height, width = (max(round(side * min(MAX_SIDE / max(sides), 1)), 1) for side in sides)
    return task._replace(shape=Shape(max(channels), height, width), has_picture_files=True)


def _sound_task(path: Path, listener: Listener) -> Task:
    task = _folder_task(path, SOUNDS, listener)

    def suitable_clips() -> Clips:
        from nntcli.data.sound.survey import choose_clips

        return choose_clips(_some_paths(task, SOUNDS, SAMPLED_SOUNDS))

    clips = system.run_in_child(suitable_clips)
    return task._replace(shape=Shape(1, 1, clips.length), sample_rate=clips.sample_rate)


def _folder_task(path: Path, medium: Medium, listener: Listener) -> Task:
    """Finds the sets and the classes. The caller gives the task its shape."""
    path = unwrapped(path)
    folders = {name: unwrapped(each) for name, each in set_folders(path).items()}
    if not folders:
        folders = {"train_set": path}
    if "train_set" not in folders:
        raise InputError(
            path, "its folders are data sets, but none is for training", "Name the one to train on."
        )
    training = folders["train_set"]
    found = survey(training, medium, labelled=True)
    if found.other_medium:
        listener.notice(medium.mixing_notice(training))
    if len(found.classes) < 2:
        raise InputError(
            training, f"there is only one class of {medium.noun}s", medium.folders_hint
        )
    roles = {name: f"class: {count:,} {medium.noun}s" for name, count in found.classes.items()}
    if training != path:
        roles |= {f"{folder.name}/": name for name, folder in folders.items()}
    sets = {name: {"path": folder} for name, folder in folders.items()}
    return Task(
        found.total,
        Shape(1, 1, 1),
        Target(len(found.classes)),
        sets,
        roles,
        class_counts=found.classes,
    )


def _some_paths(task: Task, medium: Medium, count: int) -> list[str]:
    """Those of about that many training samples, evenly spaced."""
    paths = sample_paths(task.sets["train_set"]["path"], medium)
    return list(islice(paths, 0, None, max(task.samples // count, 1)))


def _archive_task(path: Path, task_kind: TaskKind | None) -> Task:
    """Like Keras's data sets, the archive may also hold a test or validation set."""
    members, sets = names_in_archive(path), ["train_set"]
    if "x" not in members:
        sets += [name for name in DATA_SECTIONS[1:] if members & {*array_names("y", name)[1:]}]
    with ExitStack() as files:
        wanted = [array_names("x", "train_set"), *(array_names("y", name) for name in sets)]
        x, *labels = open_archive(path, wanted, files)
        if len(sizes := x.shape) > 3:
            raise InputError(
                x.name, f"a sample has the shape {sizes}", "It can be C:H:W, H:W or W."
            )
        target = _target_of(x, labels, task_kind)
        counts = _class_counts(labels[0]) if target.has_classes else {}
    if len(sizes) == 3 and sizes[0] > MAX_CHANNELS >= sizes[2]:
        sizes = sizes[2], sizes[0], sizes[1]
    label = f"label: {target.size} {'classes' if target.has_classes else 'number(s)'}"
    roles = {"x": f"input: {Shape.of(sizes)}", "y": label}
    keys = {name: {"path": path} for name in sets}
    return Task(x.count, Shape.of(sizes), target, keys, roles, class_counts=counts)


def _class_counts(labels: StoredArray) -> dict[str, int]:
    """The labels are class numbers or one-hot rows."""
    counts = Counter[int]()
    for _, chunk in labels.chunks():
        numbers = chunk.argmax(1) if labels.size > 1 else chunk.ravel().astype(int)
        counts.update(numbers.tolist())
    return {str(number): count for number, count in counts.items()}


def _target_of(x: StoredArray, labels: Sequence[StoredArray], task_kind: TaskKind | None) -> Target:
    y, numbers = labels[0], Counter[float]()
    is_one_hot, are_whole = y.size > 1, y.size == 1
    for array in labels:
        check_values(array)
        for _, chunk in array.chunks():
            is_one_hot &= bool(((chunk == 0) | (chunk == 1)).all() and (chunk.sum(1) == 1).all())
            are_whole &= bool(((chunk >= 0) & (chunk == np.floor(chunk, dtype=float))).all())
            if are_whole and len(numbers) <= MAX_CATEGORIES:
                numbers.update(chunk.ravel().tolist())
    count = max(int(max(numbers)) + 1, 2) if are_whole else y.size
    if task_kind == "classification" and not (
        is_one_hot or (are_whole and count <= MAX_CATEGORIES)
    ):
        hint = "Give class numbers from 0 or one-hot rows, or use --task regression."
        raise InputError(y.name, "the labels are no classes", hint)
    most = min(MAX_CATEGORIES if y.dtype.kind in "biu" else MAX_NUMBERED_CLASSES, y.count / 3 + 1)
    are_classes = is_one_hot or (
        are_whole and len(numbers) > 1 and count <= most and not _are_counts(x, y, numbers)
    )
    if task_kind == "classification" or (are_classes and not task_kind):
        return Target(count)
    return Target(y.size, has_classes=False)


def _are_counts(x: StoredArray, y: StoredArray, numbers: Counter[float]) -> bool:
    """Only flat samples are examined. The labels of pictures are nearly always classes."""
    if len(x.shape) > 1 or x.count != y.count:
        return False
    rows = range(0, x.count, max(x.count * x.size // SAMPLED_VALUES, 1))
    inputs, labels = (np.concatenate([*each.chunks_at(rows)], dtype=float) for each in (x, y))
    trend = Trend(labels[:, 0])
    for column in inputs.T[np.isfinite(inputs).all(axis=0)]:
        trend.add(column)
    return are_counts(numbers, trend.is_linear)
