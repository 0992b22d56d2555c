"""Writes predictions to .npy, .csv or .json files, a batch at a time."""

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
from nntcli.data.dataset import Dataset
from nntcli.data.scaling import Affine, apply
from nntcli.data.stored import Cursor, in_chunks
from nntcli.errors import InputError
from nntcli.weights.atomic import replacing
from nntcli.weights.values import Array, pieces_of

SUFFIXES = (".npy", ".csv", ".json")
MAX_COLUMNS = 16_000  # about what a spreadsheet takes
FORMULA_START = re.compile(r"\s*[-=+@]|[\t\r]")


SampleName = tuple[str, Sequence[str]]
"""A sample's name (its number, path or line), and its cells in the identifier columns."""

Sink = Callable[[NDArray[Any], Sequence[SampleName]], object]
"""Takes a batch, and the name of each sample in it."""


class Legend(NamedTuple):
    """What the values of one output mean."""

    size: int
    classes: Sequence[str] = ()  # a sigmoid output has one value, for the second of two classes
    targets: Sequence[str] = ()
    measure: str = "probability"  # the heading for a class's value
    identifiers: Sequence[str] = ()  # the input table's columns that are copied to the output

    @property
    def headings(self) -> list[str]:
        """The CSV headings of the prediction, which follow `source_headings`."""
        if not self.classes:
            return list(self.columns)
        return ["label", self.measure, *(f"{self.measure}_{name}" for name in self.classes)]

    @property
    def source_headings(self) -> list[str]:
        """The headings of the sample's name and identifiers. A clashing name gets a prefix."""
        taken = {"sample", "values", *self.headings}
        return [
            "sample",
            *(f"input_{name}" if name in taken else name for name in self.identifiers),
        ]

    @property
    def columns(self) -> Sequence[str]:
        return self.classes or self.targets or [f"value_{n}" for n in range(self.size)]

    def values(self, sample: Array) -> Array:
        """Returns one value for each of `columns`."""
        flat = sample.ravel()
        return np.append(1 - flat, flat) if len(self.classes) > self.size else flat

    def top_class(self, sample: Array) -> tuple[str, float]:
        """Returns the most likely class and its probability."""
        values = self.values(sample)
        return self.classes[int(values.argmax())], _shortest(values.max())


ERRORS = Legend(2, targets=("error", "times_usual"))
"""What `as_errors` gives for each sample. It also adds an identifier, the WORST_COLUMN."""
WORST_COLUMN = "worst_column"


def by_step(sink: Sink, steps: int) -> Sink:
    """Wraps a sink so that it receives each step of a forecast as a sample of its own."""

    def take_apart(batch: Array, sources: Sequence[SampleName]) -> None:
        width = len(sources[0][1]) // steps
        starts = range(0, steps * width, width)
        own = [(name, cells[start : start + width]) for name, cells in sources for start in starts]
        sink(batch.reshape(len(own), -1), own)

    return take_apart


def as_errors(
    sink: Sink, dataset: Dataset, affine: Affine | None, columns: Sequence[str], usual: float
) -> Sink:
    """Wraps a sink so that it receives an autoencoder's ERRORS, instead of its reconstructions.

    A sample's error is its mean squared one, after the labels' scaling `affine`, as the loss is.
    `columns` names the values of one row.
    """
    inputs = Cursor(dataset.inputs[0].array.chunks_at(dataset.rows))

    def compare(batch: Array, sources: Sequence[SampleName]) -> None:
        remaining = iter(sources)
        for outputs in in_chunks(batch):
            wanted = inputs.take(len(outputs))
            if affine is not None:
                wanted = apply(affine, wanted)
            squares = (outputs.reshape(wanted.shape) - wanted) ** 2
            by_column = squares.reshape(len(outputs), -1, len(columns)).mean(axis=1)
            errors = by_column.mean(axis=1)
            worst = zip(by_column.argmax(axis=1), remaining, strict=False)
            own = [(name, [*cells, columns[place]]) for place, (name, cells) in worst]
            with np.errstate(all="ignore"):
                sink(np.stack([errors, errors / usual], axis=1).astype(np.float32), own)

    return compare


@contextmanager
def array_file(path: Path, shape: tuple[int, ...], dtype: str = "<f4") -> Iterator[Sink]:
    """Opens an .npy file of the given shape, and yields a sink that appends to it."""
    with replacing(path) as file:
        header = {"descr": dtype, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)

        def append(batch: NDArray[Any], sources: Sequence[SampleName]) -> None:
            for piece in pieces_of(batch):
                file.write(np.ascontiguousarray(piece, dtype).data)

        yield append


@contextmanager
def records_file(path: Path, legend: Legend) -> Iterator[Sink]:
    """Opens a .csv or .json file, and yields a sink that writes a record for each sample."""
    if legend.size > MAX_COLUMNS:
        cause = (
            f"a sample has {legend.size:,} values, but this format takes at most {MAX_COLUMNS:,}"
        )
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
    writer.writerow(map(_escape_formula, legend.source_headings + legend.headings))

    def row(source: SampleName, sample: Array) -> list[object]:
        name, identifiers = source
        cells: list[object] = [_escape_formula(name), *map(_escape_formula, identifiers)]
        if legend.classes:
            label, probability = legend.top_class(sample)
            cells += _escape_formula(label), probability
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
                record["label"], probability = legend.top_class(sample)
                record[legend.measure] = probability if isfinite(probability) else None
            is_named = legend.classes or legend.targets
            record["values"] = dict(zip(columns, values, strict=True)) if is_named else values
            text.write(f"{separator}\n{json.dumps(record)}")
            separator = ","

    return write


def _shortest(value: np.floating[Any]) -> float:
    """Converts to a float that prints with no more digits than the value's own type needs."""
    return float(value) if value.itemsize == 8 else float(str(value))


def _escape_formula(cell: str) -> str:
    """Prefixes a quote to a cell that a spreadsheet would otherwise run as a formula."""
    is_formula = FORMULA_START.match(cell) and not NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell
