"""Identifier columns, such as customer_id, which are copied unchanged to the predictions."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import IO

from nntcli.data.cache import decoded
from nntcli.data.counts import words_of
from nntcli.data.listener import Listener
from nntcli.data.opening import Identifiers
from nntcli.data.preparation import Recipe
from nntcli.data.stored import table_place
from nntcli.data.tables.cells import ENCODING_HINT, is_decoded
from nntcli.data.tables.columns import matches_by_name, positions_without_names
from nntcli.data.tables.source import Source
from nntcli.errors import InputError

_NAME = re.compile(r"(?i:(.*[\W_])?(id|uuid|guid)|id[\W_].*)|.*[a-z](Id|ID)")


def is_identifier_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and not words_of(name) & {"has", "is"}


def open_identifiers(
    source: Source, recipe: Recipe, rows: range, listener: Listener, files: ExitStack
) -> Identifiers | None:
    """Returns the identifier cells of those rows, or None if the table has no such column.

    The columns are the recipe's identifiers, and any unused column that is named like one.
    """
    if not (places := _identifier_positions(source, recipe)):
        return None

    def write(file: IO[bytes]) -> None:
        """Writes one line of JSON for each block, with a list of cells for each column."""
        for block in source.blocks(listener):
            columns = list(map(block.column, places.values()))
            for cells in columns:
                if not is_decoded("".join(cells)):
                    line = block.lines[list(map(is_decoded, cells)).index(False)]
                    where = table_place(source.path, line)
                    raise InputError(where, "its identifier is not UTF-8 text", ENCODING_HINT)
            file.write(f"{json.dumps(columns)}\n".encode())

    def read(file: IO[bytes]) -> Iterator[Sequence[str]]:
        file.seek(0)
        every_row = (cells for line in file for cells in zip(*json.loads(line), strict=True))
        return islice(every_row, rows.start, rows[-1] + 1, rows.step)

    stored = decoded(("identifiers", source.key, places), write, files).file
    names = [f"column_{name}" if name.isdecimal() else name for name in places]
    return Identifiers(names, read(stored))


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
