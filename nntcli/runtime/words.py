"""A kernel's arguments as it reads them: 64 bits for each value."""

import struct
from collections import deque
from collections.abc import Callable, Iterable

import numpy as np

from nntcli.ops.axes import Table
from nntcli.ops.tensor import View

Locate = Callable[[View], int]


class Words:
    """A tuple is flattened; a view is its address, and so is a `Table`, which follows the rest."""

    def __init__(self, values: Iterable[object], locate: Locate | None = None) -> None:
        words, links = _flatten(values, locate)
        self._words = np.array(words, np.int64)
        self.address = self._words.ctypes.data
        if links:
            self._words[links] += self.address


def changes(first: Iterable[object], second: Iterable[object], locate: Locate) -> dict[int, int]:
    """The offset in bytes of each word that differs between two sets of values, and by how much."""
    pairs = zip(_flatten(first, locate)[0], _flatten(second, locate)[0], strict=True)
    return {8 * index: new - old for index, (old, new) in enumerate(pairs) if new != old}


def _flatten(values: Iterable[object], locate: Locate | None) -> tuple[list[int], list[int]]:
    """The words, and which of them count bytes from the first."""
    words: list[int] = []
    links: list[int] = []
    tables: deque[tuple[int, Table]] = deque()
    _append(words, tables, values, locate)
    while tables:
        link, table = tables.popleft()
        links.append(link)
        words[link] = 8 * len(words)
        _append(words, tables, table, locate)
    return words, links


def _append(
    words: list[int],
    tables: deque[tuple[int, Table]],
    values: Iterable[object],
    locate: Locate | None,
) -> None:
    for value in values:
        if isinstance(value, int) or value is None:
            words.append(value or 0)
        elif isinstance(value, float):
            words.extend(struct.unpack("q", struct.pack("d", value)))
        elif isinstance(value, View) and locate:
            words.append(locate(value))
        elif isinstance(value, Table):
            tables.append((len(words), value))
            words.append(0)
        else:
            assert isinstance(value, tuple)
            _append(words, tables, value, locate)
