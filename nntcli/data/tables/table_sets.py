"""Reads the tables in a folder, or several that are listed, as one table.

Only one file is open at a time. A row's line number also says which file it is in; see FILE_SHIFT.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from nntcli.config.data_sets import TableKeys
from nntcli.data.cache import stamp
from nntcli.data.classes import in_order
from nntcli.data.folders import Medium, samples_in
from nntcli.data.listener import Listener
from nntcli.data.stored import FILE_SHIFT
from nntcli.data.tables.layout import PATH_COLUMNS, detect_layout
from nntcli.data.tables.source import Block, Source
from nntcli.data.tables.text import Lines
from nntcli.errors import InputError, KeyHint

# Beside .csv files, a .txt file is more likely to be notes than a table.
TABLES = Medium("table", (".csv", ".tsv")), Medium("table", (".txt", ".data"))

Paths = Path | Sequence[Path]
"""A table or a folder of tables; or several of them, which are read in the order given."""


def open_tables(paths: Paths, keys: TableKeys, listener: Listener, files: ExitStack) -> Source:
    """Returns a plain Source for a single file, unless a key names one of the PATH_COLUMNS."""
    listed = [paths] if isinstance(paths, Path) else list(paths)
    is_single = len(listed) == 1 and not listed[0].is_dir()
    try:
        found = dict(each for path in listed for each in tables_in(path))
        first = Source.open(Path(next(iter(found))), keys, listener, files)
        key = stamp(found), tuple(found.values())
    except OSError as error:
        raise InputError(error.filename, f"cannot read it: {error.strerror}") from None
    named, layout = {*keys.label, *keys.recording, keys.subject}, first.layout
    added = [name for name in PATH_COLUMNS if name in named and not first.find(name)]
    if is_single and not added:
        return first
    places = range(len(layout.names), len(layout.names) + len(added))
    layout = layout._replace(
        names=layout.names + added,
        is_numeric=layout.is_numeric + [False] * len(added),
        empty_columns=[*layout.empty_columns, *places],  # so they are used only where named
    )
    return TableSet(
        listed[0] if len(listed) == 1 else listed[0].parent,
        keys,
        layout,
        (*first.key, key, added, keys.ignore, keys.identifiers, keys.label),
        tables=() if is_single else tuple(found),
        first=first,
        folders=found,
    )


def tables_in(path: Path) -> list[tuple[str, str]]:
    """Returns each table's path, and the top-level folder that it is in, or ""."""
    if not path.is_dir():
        return [(str(path), path.absolute().parent.name)]
    for medium in TABLES:
        if found := list(samples_in(path, medium, labelled=False)):
            return found
    raise InputError(path, "there are no tables here", "Their names must end in .csv or .tsv.")


def listed_tables(folder: Path, patterns: Sequence[str]) -> Paths:
    """Returns the files that the key `files` chooses, or the folder if it is not set."""
    paths: list[Path] = []
    for pattern in patterns:
        if (folder / pattern).exists():
            paths.append(folder / pattern)
        elif not Path(pattern).is_absolute() and (found := [*map(str, folder.glob(pattern))]):
            paths += map(Path, in_order(found))
        else:
            raise InputError(folder / pattern, "there is no such file")
    return paths or folder


@dataclass(frozen=True, kw_only=True)
class TableSet(Source):
    """It has the columns of the `first` table, which are found by name in the others."""

    first: Source
    folders: dict[str, str]  # as `tables_in` gives them

    def blocks(self, listener: Listener) -> Iterator[Block]:
        head, added = self._head(self.first.path), self.layout.names[len(self._names) :]
        for number, (name, folder) in enumerate(self.folders.items()):
            listener.progress(f"reading {self.path}", number / len(self.folders))
            table = self._table(Path(name), head)
            constants = [folder if each == "folder" else table.path.stem for each in added]
            width = len(table.layout.names)
            # A row is followed by an empty cell for the columns that it lacks, and the constants.
            order = [*self._positions_in(table), *range(width + 1, width + 1 + len(added))]
            for lines, cells in table.blocks(Listener()):
                if order != list(range(width)):
                    cells = _rearranged(cells, width, ["", *constants], order)
                yield Block([(number << FILE_SHIFT) + line for line in lines], cells)
        listener.progress("", 1)

    @property
    def _names(self) -> list[str]:
        return self.first.layout.names

    def _head(self, path: Path) -> list[str]:
        """Returns a file's lines up to the one on which the first table has its header."""
        return list(islice(Lines(path, self.keys.encoding), self.layout.header_line))

    def _table(self, path: Path, head: list[str]) -> Source:
        """Detection is slow, so a file that starts as the first does is taken to be like it."""
        layout = self.first.layout
        if self._head(path) != head:
            layout = detect_layout(path, self.keys)
        return replace(
            self.first, path=path, layout=layout, key=(stamp([path]),), keeps_empty=self.keeps_empty
        )

    def _positions_in(self, table: Source) -> list[int]:
        """Returns where the table has each column, or its width for one that it may lack."""
        if table.layout.names == self._names:
            return list(range(len(self._names)))
        unused = [*self.keys.ignore, *self.keys.identifiers]
        if self.keeps_empty and not self.keys.horizon:  # rows to predict need no label
            unused += self.keys.label
        optional = {place for name in unused for place in self.first.find(name)}
        positions = []
        for position, name in enumerate(self._names):
            table.check_unambiguous(name)
            if found := table.find(name):
                positions.append(found[0])
            elif position in optional or position in self.layout.empty_columns:
                positions.append(len(table.layout.names))
            else:
                cause = f"there is no column '{name}', which {self.first.path} has"
                template = "Add it, or list it in {}. To read only some of the tables, use {}."
                raise InputError(table.path, cause, KeyHint(template, "ignore", "files"))
        return positions


def _rearranged(cells: list[str], width: int, constants: list[str], order: list[int]) -> list[str]:
    """Takes the columns in that order, from rows of `width` cells that end in the constants."""
    rows = len(cells) // width
    result = [""] * (rows * len(order))
    for place, column in enumerate(order):
        own = cells[column::width] if column < width else [constants[column - width]] * rows
        result[place :: len(order)] = own
    return result
