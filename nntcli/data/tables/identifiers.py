"""Says which sample a prediction is for: its lines, its time, and columns such as customer_id."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import repeat
from struct import unpack
from typing import IO, Any

import numpy as np

from nntcli.data.cache import decoded
from nntcli.data.counts import words_of
from nntcli.data.listener import Listener
from nntcli.data.opening import Identifiers, Opening
from nntcli.data.preparation import Clock, Grouping, Recipe
from nntcli.data.stored import CHUNK_BYTES, INT64, Rows, StoredArray, file_and_line
from nntcli.data.tables.cells import ENCODING_HINT, is_decoded
from nntcli.data.tables.clocks import write_later
from nntcli.data.tables.columns import matches_by_name, positions_without_names
from nntcli.data.tables.recordings import Recordings
from nntcli.data.tables.source import Source
from nntcli.errors import InputError

_NAME = re.compile(r"(?i:(.*[\W_])?(id|uuid|guid)|id[\W_].*)|.*[a-z](Id|ID)")


def is_identifier_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and not words_of(name) & {"has", "is"}


def sample_names(values: StoredArray, samples: Rows, window: int) -> Iterator[str]:
    """Yields each sample's last line; or in a set of several tables, its file and its lines."""
    assert values.lines
    lines = values.lines, values.lines.take(range(window - 1, values.count))
    firsts, lasts = (_values_at(each, samples) for each in lines)
    if not values.tables:
        yield from map(str, lasts)
        return
    for first, last in zip(firsts, lasts, strict=True):
        (name, start), (_, end) = (file_and_line(line, values.tables) for line in (first, last))
        yield f"{name}:{start}-{end}" if window > 1 else f"{name}:{end}"


def sample_identifiers(
    source: Source, recipe: Recipe, samples: Rows, found: Recordings | None, opening: Opening
) -> Identifiers | None:
    """Returns the identifiers in each sample's last row, with its subject, recording and time.

    A forecast has the cells of each of its steps in turn, with the time that the step is for.
    """
    grouping = recipe.grouping or Grouping()
    listed = [*recipe.identifiers, *grouping.names, *filter(None, [grouping.time])]
    if found:
        last = found.marks.take(range(recipe.window - 1, found.marks.count))
        rows = _values_at(last, samples, "row")
    else:
        assert isinstance(samples, range)
        rows = (first + recipe.window - 1 for first in samples)
    with_listed = replace(recipe, identifiers=listed)
    own = open_identifiers(source, with_listed, rows, opening.listener, opening.files)
    ahead = range(recipe.horizon, recipe.horizon + (recipe.steps or 1))
    by_step: Iterator[list[Sequence[str]]]
    if own and found and found.grouping.clock and recipe.horizon:
        name = found.grouping.time if matches_by_name(source, recipe) else grouping.time
        times, place = _values_at(last, samples, "time"), own.columns.index(_heading(name))
        by_step = map(
            partial(_at_later_times, found.grouping.clock, ahead, place), times, own.cells
        )
    else:
        by_step = ([row] * len(ahead) for row in (own.cells if own else repeat(())))
    if len(ahead) == 1:
        return own and own._replace(cells=(step for (step,) in by_step))
    columns = own.columns if own else []
    cells = (
        [cell for row, step in zip(steps, ahead, strict=True) for cell in (*row, str(step))]
        for steps in by_step
    )
    return Identifiers([*columns, "forecast_step" if "step" in columns else "step"], cells)


def _at_later_times(
    clock: Clock, ahead: range, place: int, time: float, row: Sequence[str]
) -> list[Sequence[str]]:
    later = write_later(clock, time, row[place], ahead)
    return [[*row[:place], then, *row[place + 1 :]] for then in later]


def _values_at(array: StoredArray, rows: Rows, field: str = "") -> Iterator[Any]:
    for chunk in array.chunks_at(rows):
        yield from (chunk[field] if field else chunk)[:, 0].tolist()


def open_identifiers(
    source: Source, recipe: Recipe, rows: Iterable[int], listener: Listener, files: ExitStack
) -> Identifiers | None:
    """Returns the identifier cells of those rows, or None if the table has no such column.

    The columns are the recipe's identifiers, and any unused column that is named like one.
    """
    if not (places := _identifier_positions(source, recipe)):
        return None

    def write(file: IO[bytes]) -> int:
        """Writes each row's cells as JSON, and then where each row starts and the last ends."""
        import tempfile  # only the child process needs it

        with tempfile.TemporaryFile() as bounds:
            bounds.write(bytes(INT64.itemsize))
            for block in source.blocks(listener):
                columns = list(map(block.column, places.values()))
                for cells in columns:
                    if not is_decoded("".join(cells)):
                        where = source.place(block.lines[list(map(is_decoded, cells)).index(False)])
                        raise InputError(where, "its identifier is not UTF-8 text", ENCODING_HINT)
                texts = list(map(json.dumps, zip(*columns, strict=True)))
                bounds.write((file.tell() + np.cumsum([*map(len, texts)], dtype=INT64)).tobytes())
                file.write("".join(texts).encode())
            start = file.tell()
            bounds.seek(0)
            file.writelines(iter(partial(bounds.read, CHUNK_BYTES), b""))
        return start

    file, start = decoded(("identifiers", source.key, places), write, files)

    def read(row: int) -> Sequence[str]:
        first, end = unpack("<2q", os.pread(file.fileno(), 16, start + INT64.itemsize * row))
        cells: list[str] = json.loads(os.pread(file.fileno(), end - first, first))
        return cells

    return Identifiers(list(map(_heading, places)), map(read, rows))


def _heading(name: str) -> str:
    return f"column_{name}" if name.isdecimal() else name


def _identifier_positions(source: Source, recipe: Recipe) -> dict[str, int]:
    inputs, names = {feature.name for feature in recipe.features}, source.layout.names
    if not matches_by_name(source, recipe):
        places = positions_without_names(source, recipe, inputs)
        return {name: places[name] for name in recipe.identifiers if name in places}
    used = inputs | {label.name for label in recipe.labels}
    taken = {place for name in used for place in source.find(name)}
    listed = {place for name in recipe.identifiers for place in source.find(name)}
    return {
        names[place]: place
        for place in source.positions
        if place in listed or (place not in taken and is_identifier_name(names[place]))
    }
