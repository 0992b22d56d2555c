"""The columns that say whose row it is. Predictions repeat them, as they are written."""

import json
import re
from collections.abc import Iterator
from contextlib import ExitStack
from typing import IO

from nntcli.data.cache import decoded
from nntcli.data.listener import Listener
from nntcli.data.opening import Identifiers
from nntcli.data.preparation import Recipe
from nntcli.data.stored import table_place
from nntcli.data.table.cells import ENCODING_HINT, is_decoded
from nntcli.data.table.columns import goes_by_name, places_in
from nntcli.data.table.source import Source
from nntcli.errors import InputError

_NAME = re.compile(r"(?i:(.*[\W_])?(id|uuid|guid)|id[\W_].*)|.*[a-z](Id|ID)")


def is_identifier_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def open_identifiers(
    source: Source, recipe: Recipe, rows: range, listener: Listener, files: ExitStack
) -> Identifiers | None:
    """At those rows: the recipe's that the table has, and unused columns named like one."""
    if not (places := _places(source, recipe)):
        return None

    def write(file: IO[bytes]) -> None:
        for block in source.blocks(listener):
            columns = map(block.column, places.values())
            for line, *cells in zip(block.lines, *columns, strict=True):
                if not is_decoded("".join(cells)):
                    where = table_place(source.path, line)
                    raise InputError(where, "its identifier is not UTF-8 text", ENCODING_HINT)
                file.write(f"{json.dumps(cells)}\n".encode())

    def read(file: IO[bytes]) -> Iterator[list[str]]:
        file.seek(0)
        lines = zip(range(rows.stop), file, strict=False)
        return (json.loads(line) for row, line in lines if row in rows)

    stored = decoded(("identifiers", source.key, places), write, files).file
    names = [f"column_{name}" if name.isdecimal() else name for name in places]
    return Identifiers(names, read(stored))


def _places(source: Source, recipe: Recipe) -> dict[str, int]:
    inputs, names = {feature.name for feature in recipe.features}, source.layout.names
    if not goes_by_name(source, recipe):
        places = places_in(source, recipe, inputs)
        return {name: places[name] for name in recipe.identifiers if name in places}
    used = inputs | {label.name for label in recipe.labels}
    taken = {place for name in used for place in source.find(name)}
    listed = {place for name in recipe.identifiers for place in source.find(name)}
    return {
        names[place]: place
        for place in source.positions
        if place in listed or (place not in taken and is_identifier_name(names[place]))
    }
