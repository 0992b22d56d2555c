"""Source: a table's file together with its layout. It reads the rows in blocks."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nntcli.config.data_sets import TableKeys
from nntcli.data.arrays.readers import require_file
from nntcli.data.cache import decoded, stamp
from nntcli.data.listener import Listener
from nntcli.data.stored import line_name, table_place
from nntcli.data.tables.cells import as_name, finder, read_numbers
from nntcli.data.tables.layout import Layout, detect_layout
from nntcli.data.tables.text import Lines, Syntax, has_width, records
from nntcli.errors import Hint, InputError, KeyHint
from nntcli.wording import nearest

BLOCK_CHARACTERS = 2**17
TOTALS = ("total", "totals", "total:", "grand total", "sum", "average")


class Block(NamedTuple):
    """Consecutive rows of a table, with the line on which each starts."""

    lines: list[int]
    cells: list[str]  # row after row

    def column(self, position: int) -> list[str]:
        return self.cells[position :: len(self.cells) // len(self.lines)]

    def columns(self, positions: NDArray[np.intp]) -> list[str]:
        """Returns the cells of those columns, row after row, without a loop over columns."""
        cells = np.array(self.cells, object).reshape(len(self.lines), -1)
        chosen: list[str] = cells[:, positions].ravel().tolist()
        return chosen

    def take(self, rows: Sequence[int]) -> "Block":
        width = len(self.cells) // len(self.lines)
        cells = [cell for row in rows for cell in self.cells[row * width : (row + 1) * width]]
        return Block([self.lines[row] for row in rows], cells)


@dataclass(frozen=True)
class Source:
    path: Path
    keys: TableKeys
    layout: Layout
    key: tuple[object, ...]  # the file's stamp, and all else that decides how its cells are read
    keeps_empty: bool = False  # whether a row of empty cells is a sample
    tables: tuple[str, ...] = ()  # the files of a set that has several

    @classmethod
    def open(cls, path: Path, keys: TableKeys, listener: Listener, files: ExitStack) -> "Source":
        try:
            require_file(path)
            key = (
                stamp([path]),
                keys.header,
                keys.delimiter,
                keys.decimal,
                keys.quotes,
                keys.encoding,
            )
        except OSError as error:
            raise InputError(path, f"cannot read the file: {error.strerror}") from None
        found = decoded(("layout", key), lambda file: detect_layout(path, keys), files)
        layout = Layout(*found.notes)
        if layout.title_rows:
            listener.notice(
                f"{path}: skipped {layout.title_rows} row(s) above the header, "
                f"which is on line {layout.header_line}."
            )
        return cls(path, keys, layout, key)

    def with_empty_rows(self) -> "Source":
        return replace(self, key=(*self.key, "with empty rows"), keeps_empty=True)

    @cached_property
    def positions(self) -> list[int]:
        """The positions of all columns but those that are entirely empty."""
        return sorted(set(range(len(self.layout.names))).difference(self.layout.empty_columns))

    @cached_property
    def find(self) -> Callable[[str], list[int]]:
        return finder(self.layout.names)

    def position(self, name: str, purpose: str) -> int:
        """Returns the index of the column with that name, or else with that number from 1.

        `purpose` ends the message if there is no such column.
        """
        self.check_unambiguous(name)
        names = self.layout.names
        if found := self.find(as_name(name)):
            return found[0]
        if re.fullmatch("[0-9]{1,9}", name) and 1 <= int(name) <= len(names):
            return int(name) - 1
        hint: Hint = nearest(name, names)
        if not self.layout.header_line:
            template = f"It has no header: give a number from 1 to {len(names)}, or use {{}}."
            hint = KeyHint(template, ("header", "true"))
        raise InputError(self.path, f"there is no column '{name}' {purpose}", hint)

    def place(self, line: int, column: str = "") -> str:
        """Where a row of a block is, or one of its cells."""
        return table_place(self.path, line, column, self.tables)

    def line_name(self, line: int) -> str:
        return line_name(line, self.tables)

    def check_unambiguous(self, name: str) -> None:
        """Refuses a name that two columns have."""
        found = self.find(as_name(name))
        if len(found) > 1:
            cause = f"columns {found[0] + 1} and {found[1] + 1} are both named '{name}'"
            where = table_place(self.path, self.layout.header_line)
            raise InputError(where, cause, "Rename one of them.")

    def blocks(self, listener: Listener) -> Iterator[Block]:
        lines, width = Lines(self.path, self.keys.encoding), len(self.layout.names)
        block, end, size = Block([], []), BLOCK_CHARACTERS, self.path.stat().st_size
        syntax = Syntax(self.layout.delimiter, self.keys.quotes, self.keeps_empty or width == 1)
        for line, cells in records(lines, syntax, self.path, strict=True):
            if line <= self.layout.header_line:
                continue
            if lines.characters_read > end and block.lines:
                listener.progress(f"reading {self.path}", min(end / size, 0.99))
                yield block
                block, end = Block([], []), lines.characters_read + BLOCK_CHARACTERS
            block.lines.append(line)
            block.cells.extend(cells if len(cells) == width else self._trimmed(line, cells))
        if not block.lines:
            raise InputError(self.path, "there is a header, but no row below it")
        if stamp([self.path]) != self.key[0]:
            raise InputError(self.path, "the file changed while it was read", "Try again.")
        self._refuse_total(block)
        yield block
        listener.progress("", 1)

    def numbers(self, cells: Sequence[str]) -> NDArray[np.float64]:
        return read_numbers(cells, self.layout.decimal, is_grouped=bool(self.keys.decimal))

    def _refuse_total(self, block: Block) -> None:
        """Refuses a last row of totals, as spreadsheets have, which would pass for a sample."""
        *others, last = (cell.strip().casefold() for cell in block.column(self.positions[0]))
        if others and last in TOTALS and last not in others:
            where = table_place(self.path, block.lines[-1])
            raise InputError(where, "the last row looks like a total", "Remove it, or move it up.")

    def _trimmed(self, line: int, cells: list[str]) -> list[str]:
        if not has_width(cells, width := len(self.layout.names)):
            cause = f"the row has {len(cells)} cell(s), but the table has {width} column(s)"
            template = f"Fix the row. If the delimiter is not a {self.layout.delimiter}, use {{}}."
            hint = KeyHint(template, "delimiter")
            raise InputError(table_place(self.path, line), cause, hint)
        return cells[:width]
