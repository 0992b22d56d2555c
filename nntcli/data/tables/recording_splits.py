"""Holds out whole subjects or recordings, or the end of each recording."""

from collections import Counter
from contextlib import ExitStack
from itertools import repeat
from typing import IO

import numpy as np
from numpy.typing import NDArray

from nntcli.data.cache import decoded
from nntcli.data.preparation import Split
from nntcli.data.splits import check_sides, class_quotas, classes_of, draw
from nntcli.data.stored import StoredArray
from nntcli.data.tables.recordings import Marks, Recordings, window_starts
from nntcli.errors import InputError, KeyHint

Sides = tuple[StoredArray, StoredArray]
"""The first rows of the samples to train on, and of those held out."""

MIXED = -1  # the class of a group that has several


def divide_in_time(
    split: Split, found: Recordings, span: int, hop: int, label_rows: int, files: ExitStack
) -> Sides:
    """Cuts each recording. The last `label_rows` of a sample's `span` rows have its labels."""
    if subject := found.grouping.subject:
        cause = f"`split = {split.kind}` would put each '{subject}' on both sides"
        hint = "Use `split = random` to hold out whole subjects, or move the column to 'recording'."
        raise InputError(found.marks.name, cause, hint)
    looks_back = span - label_rows if split.kind == "future" else 0

    def cuts(marks: Marks) -> NDArray[np.float64]:
        return np.asarray(marks["end"] - np.round((marks["end"] - marks["first"]) * split.share))

    kept = window_starts(found, span, hop, files, lambda rows, marks: rows + span <= cuts(marks))
    held_out = window_starts(
        found, span, hop, files, lambda rows, marks: rows + looks_back >= cuts(marks)
    )
    check_sides(split, found.marks.name, kept.count, held_out.count)
    return kept, held_out


def divide_groups(
    split: Split,
    found: Recordings,
    span: int,
    hop: int,
    labels: StoredArray | None,
    files: ExitStack,
) -> Sides:
    """Draws whole subjects, or else whole recordings, and at least one.

    `labels` has the class of a sample at each row. The groups that have a single class are then
    drawn in proportion, and each class keeps one to train on.
    """
    samples = window_starts(found, span, hop, files)

    def write(file: IO[bytes]) -> None:
        strata: dict[int, int] = {}
        groups = (
            group for marks in found.marks.chunks_at(samples) for group in marks["group"].flat
        )
        classes = classes_of(labels.chunks_at(samples)) if labels else repeat(0, samples.count)
        for group, number in zip(map(int, groups), classes, strict=True):
            strata[group] = number if strata.get(group, number) == number else MIXED
        counts = Counter(strata.values())
        quotas = class_quotas(counts, max(split.share, 1 / len(strata)))
        if quotas.total() in (0, len(strata)):
            raise _too_few_groups(found, len(strata))
        is_held = np.zeros(found.groups, np.bool_)
        is_held[list(strata)] = list(draw(iter(strata.values()), counts, quotas, split.seed))
        file.write(is_held.tobytes())

    key = "groups", split, found.marks.digest, samples.digest, labels and labels.checksum
    file = decoded(key, write, files).file
    file.seek(0)
    is_held = np.frombuffer(file.read(found.groups), np.bool_)
    kept = window_starts(found, span, hop, files, lambda _, marks: ~is_held[marks["group"]])
    return kept, window_starts(found, span, hop, files, lambda _, marks: is_held[marks["group"]])


def _too_few_groups(found: Recordings, count: int) -> InputError:
    noun = "subject" if found.grouping.subject else "recording"
    cause = (
        f"there is only one {noun}{' of each class' if count > 1 else ''}, so none can be held out"
    )
    if found.grouping.subject:
        template = "Add subjects; or name the column in {} instead, with `split = tail`."
        return InputError(found.marks.name, cause, KeyHint(template, "recording"))
    return InputError(found.marks.name, cause, "Add recordings, or use `split = tail`.")
