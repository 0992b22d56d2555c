"""Predictions as .npy, .csv or .json, written batch by batch."""

import csv
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from io import TextIOWrapper
from math import isfinite
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nntcli.config.values import NUMBER
from nntcli.errors import InputError
from nntcli.weights.atomic import replacing
from nntcli.weights.checkpoint import Array, pieces_of

SUFFIXES = (".npy", ".csv", ".json")
MOST_COLUMNS = 16_000  # about what a spreadsheet takes
FORMULA_START = re.compile(r"\s*[-=+@]|[\t\r]")


SampleName = tuple[str, Sequence[str]]
"""Its number, a picture's path or a table's line; and its cells in the `Legend`'s identifiers."""

Sink = Callable[[NDArray[Any], Sequence[SampleName]], object]
"""Takes a batch, and the name of each sample in it."""


class Legend(NamedTuple):
    """What the values of one output mean."""

    size: int
    classes: Sequence[str] = ()  # two for a single value, which is the second one's probability
    targets: Sequence[str] = ()
    measure: str = "probability"  # of a class
    identifiers: Sequence[str] = ()  # a table's columns that are repeated

    @property
    def headings(self) -> list[str]:
        """Of a row of a CSV file, after the sample's name and identifiers."""
        if not self.classes:
            return list(self.columns)
        return ["label", self.measure, *(f"{self.measure}_{name}" for name in self.classes)]

    @property
    def source_headings(self) -> list[str]:
        """An identifier gives way to a column that predictions have anyway."""
        taken = {"sample", "values", *self.headings}
        return [
            "sample",
            *(f"input_{name}" if name in taken else name for name in self.identifiers),
        ]

    @property
    def columns(self) -> Sequence[str]:
        return self.classes or self.targets or [f"value_{n}" for n in range(self.size)]

    def values(self, sample: Array) -> Array:
        """One for each column."""
        flat = sample.ravel()
        return np.append(1 - flat, flat) if len(self.classes) > self.size else flat

    def verdict(self, sample: Array) -> tuple[str, float]:
        """The likeliest class, and its probability."""
        values = self.values(sample)
        return self.classes[int(values.argmax())], _shortest(values.max())


@contextmanager
def array_file(path: Path, shape: tuple[int, ...], dtype: str = "<f4") -> Iterator[Sink]:
    with replacing(path) as file:
        header = {"descr": dtype, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        yield lambda batch, sources: file.writelines(
            np.ascontiguousarray(piece, dtype).data for piece in pieces_of(batch)
        )


@contextmanager
def records_file(path: Path, legend: Legend) -> Iterator[Sink]:
    """A row or an object for each sample."""
    if legend.size > MOST_COLUMNS:
        cause = f"a sample has {legend.size:,} values, and such a file at most {MOST_COLUMNS:,}"
        raise InputError(path, cause, "Write an .npy file.")
    with replacing(path) as file:
        text = TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
        if path.suffix.lower() == ".csv":
            yield _csv_sink(text, legend)
        else:
            yield _json_sink(text, legend)
            text.write("\n]\n")
        text.detach()


def _csv_sink(text: IO[str], legend: Legend) -> Sink:
    writer = csv.writer(text)
    writer.writerow(map(_as_text, legend.source_headings + legend.headings))

    def row(source: SampleName, sample: Array) -> list[object]:
        name, identifiers = source
        cells: list[object] = [_as_text(name), *map(_as_text, identifiers)]
        if legend.classes:
            label, probability = legend.verdict(sample)
            cells += _as_text(label), probability
        return [*cells, *map(_shortest, legend.values(sample))]

    return lambda batch, sources: writer.writerows(map(row, sources, batch))


def _json_sink(text: IO[str], legend: Legend) -> Sink:
    separator, columns, headings = "[", legend.columns, legend.source_headings

    def write(batch: Array, sources: Sequence[SampleName]) -> None:
        nonlocal separator
        for (name, identifiers), sample in zip(sources, batch, strict=True):
            values = [x if isfinite(x) else None for x in map(_shortest, legend.values(sample))]
            record: dict[str, Any] = dict(zip(headings, [name, *identifiers], strict=True))
            if legend.classes:
                record["label"], probability = legend.verdict(sample)
                record[legend.measure] = probability if isfinite(probability) else None
            is_named = legend.classes or legend.targets
            record["values"] = dict(zip(columns, values, strict=True)) if is_named else values
            text.write(f"{separator}\n{json.dumps(record)}")
            separator = ","

    return write


def _shortest(value: np.floating[Any]) -> float:
    """With no more digits than its own type needs."""
    return float(value) if value.itemsize == 8 else float(str(value))


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    is_formula = FORMULA_START.match(cell) and not NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell
