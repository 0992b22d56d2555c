"""The first rows of a table or of a few in a set, from which `init` guesses how rows relate."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from nntcli.data.listener import Listener
from nntcli.data.tables.cells import is_missing
from nntcli.data.tables.clocks import Times, holds_dates
from nntcli.data.tables.dates import find_order, read_times
from nntcli.data.tables.source import Source
from nntcli.data.tables.table_sets import TableSet

MAX_CELLS, MAX_TABLES = 2**19, 64

Codes = NDArray[np.intp]
"""A number for each row, which is the same for rows that belong together."""


class Excerpt:
    def __init__(self, source: Source) -> None:
        parts = [("", source)]
        if isinstance(source, TableSet):
            tables = list(source.folders.items())[:: len(source.folders) // MAX_TABLES + 1]
            parts = [(folder, replace(source, folders={name: folder})) for name, folder in tables]
        self.source, self._width, rows = source, len(source.layout.names), []
        # Separate strings would take six times the memory of one text and the cells' bounds in it.
        self._blocks: list[tuple[str, NDArray[np.int32]]] = []
        for _, part in parts:
            rows.append(0)
            for lines, cells in part.blocks(Listener()):
                bounds = np.cumsum([0, *map(len, cells)], dtype=np.int32)
                self._blocks.append(("".join(cells), bounds))
                rows[-1] += len(lines)
                if rows[-1] * self._width >= MAX_CELLS / len(parts):
                    break
        self.rows = sum(rows)
        self.files: Codes = np.repeat(np.arange(len(parts)), rows)
        self.folders = _numbered([folder for folder, _ in parts])[self.files]

    def cells(self, position: int) -> list[str]:
        cells: list[str] = []
        for text, bounds in self._blocks:
            starts, ends = (bounds[n :: self._width].tolist() for n in (position, position + 1))
            cells += [text[start:end] for start, end in zip(starts, ends, strict=False)]
        return cells

    def codes(self, position: int) -> Codes:
        return _numbered(self.cells(position))

    def distinct(self, position: int) -> set[str]:
        return {cell.strip() for cell in set(self.cells(position))}

    def is_filled(self, position: int) -> bool:
        return not any(is_missing(cell) and cell != "NA" for cell in self.distinct(position))

    def groups(self, positions: list[int]) -> Codes:
        """Rows belong together if they are in one file, and agree in those columns."""
        groups = self.files
        for position in positions:
            groups = joined(groups, self.codes(position))
        return groups

    @cached_property
    def dates(self) -> list[int]:
        """The positions of the columns that hold dates or times of day."""
        return [n for n in self.source.positions if holds_dates(self.source, self.cells(n))]

    def times(self, position: int) -> Times:
        cells = self.cells(position)
        if position not in self.dates:
            return self.source.numbers(cells)
        order = self.source.keys.date_order or find_order(cells)
        return read_times(cells, "dmy" if order == "any" else order)


def joined(first: Codes, second: Codes) -> Codes:
    """Rows belong together if they do in both."""
    return np.unique(first * (second.max() + 1) + second, return_inverse=True)[1]


def _numbered(names: list[str]) -> Codes:
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
    return np.fromiter(map(numbers.__getitem__, names), np.intp, len(names))
