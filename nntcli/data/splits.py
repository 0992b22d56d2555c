"""Holds out part of a training set for validation. Only row numbers are stored, no samples."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import repeat
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from nntcli.data.cache import decoded
from nntcli.data.ports import Port
from nntcli.data.preparation import Split
from nntcli.data.stored import CHUNK_BYTES, INT64, Rows, StoredArray, spool
from nntcli.errors import InputError, KeyHint


def divide(
    split: Split,
    samples: range,
    labels: StoredArray,
    port: Port,
    files: ExitStack,
    span: int = 1,
) -> tuple[Rows, Rows]:
    """The samples to train on, and those held out. A sample covers `span` consecutive rows."""
    if split.kind != "random":
        rows = samples.stop + span - 1
        cut = rows - round(rows * split.share)
        sides = range(0, cut - span + 1, samples.step), range(cut, samples.stop, samples.step)
        check_sides(split, labels.name, len(sides[0]), len(sides[1]))
        return sides
    if samples.step < span:
        cause = "the windows overlap, so a random split would validate on rows that were trained on"
        hint = KeyHint("Use {}, or {}.", ("split", "tail"), ("hop", span))
        raise InputError(labels.name, cause, hint)
    strata = None  # the labels, if each class is to be split in proportion
    if has_one_class(port):
        # The array itself keeps its checksum, which the data set's fingerprint needs again.
        is_whole = samples == range(labels.count) and not labels.digest
        strata = labels if is_whole else labels.take(samples)
    key = f"{split} {samples} {strata.checksum if strata else None}"

    def classes() -> Iterator[int]:
        return (
            classes_of(chunk for _, chunk in strata.chunks()) if strata else repeat(0, len(samples))
        )

    def write_index(file: IO[bytes]) -> int:
        counts = Counter(classes())
        quotas = class_quotas(counts, split.share)
        check_sides(split, labels.name, len(samples) - quotas.total(), quotas.total())
        for side in (False, True):  # first the kept rows, then those held out
            draws = zip(samples, draw(classes(), counts, quotas, split.seed), strict=True)
            file.writelines(row.to_bytes(8, "little") for row, held in draws if held is side)
        return len(samples) - quotas.total()

    file, kept = decoded(("split", key), write_index, files)
    index = StoredArray(labels.name, file, 0, 8, len(samples), (), INT64, digest=key)
    return index.take(range(kept)), index.take(range(kept, len(samples)))


def rows_covered(samples: Rows, window: int, files: ExitStack) -> Rows:
    """The rows in the windows that start at those samples. Each is listed once."""
    if isinstance(samples, range):
        return range(samples[-1] + window)
    if window == 1:
        return samples
    count = 0

    def pieces() -> Iterator[bytes]:
        nonlocal count
        previous = -window
        for _, starts in samples.chunks(max(CHUNK_BYTES // (8 * window), 1)):
            added = np.minimum(np.diff(starts[:, 0], prepend=previous), window)
            rows = np.repeat(starts[:, 0] + window - added.cumsum(), added) + np.arange(added.sum())
            count, previous = count + len(rows), starts[-1, 0]
            yield rows.tobytes()

    file = spool(pieces(), files)
    return replace(samples, file=file, start=0, count=count, digest=f"{samples.digest} by {window}")


def has_one_class(port: Port) -> bool:
    """Whether each sample has one class, so that a split can keep the classes' shares."""
    return port.has_classes and port.shape.size == port.shape.width


def classes_of(labels: Iterator[NDArray[Any]]) -> Iterator[int]:
    for chunk in labels:
        if chunk.shape[1] > 1:
            yield from chunk.argmax(axis=1).tolist()
        else:  # a class number, or the probability of the second of two classes
            yield from chunk[:, 0].round().astype(int).tolist()


def class_quotas(counts: Counter[int], share: float) -> Counter[int]:
    """How many to hold out of each class, by largest remainders. Each keeps one to train on."""
    quotas = Counter({number: int(count * share) for number, count in counts.items()})
    by_remainder = sorted(counts, key=lambda number: quotas[number] - counts[number] * share)
    with_room = [number for number in by_remainder if quotas[number] + 1 < counts[number]]
    quotas.update(with_room[: max(round(counts.total() * share) - quotas.total(), 0)])
    return quotas


def draw(
    classes: Iterator[int], counts: Counter[int], quotas: Counter[int], seed: int
) -> Iterator[bool]:
    """Whether each sample is held out: Knuth's selection sampling, within each class."""
    from random import Random  # unlike NumPy, it promises the same numbers in every version

    random, left, wanted = Random(seed).random, dict(counts), dict(quotas)
    for number in classes:
        is_held = random() * left[number] < wanted[number]
        left[number] -= 1
        wanted[number] -= is_held
        yield is_held


def check_sides(split: Split, name: str, kept: int, held_out: int) -> None:
    if not (kept and held_out):
        purpose, remedy = ("validate", "Raise") if kept else ("train", "Lower")
        cause = f"`validation_split = {split.share:g}` leaves no sample to {purpose} on"
        raise InputError(name, cause, f"{remedy} it, or add samples.")
