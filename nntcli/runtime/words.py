"""A kernel's arguments as it reads them: 64 bits for each value."""

import struct
from collections import deque
from collections.abc import Callable, Iterable

import numpy as np

from nntcli.ops.axes import Table
from nntcli.ops.tensor import View

Locate = Callable[[View], int]


class Words:
    """A tuple is flattened; a view is its address, and so is a `Table`, which follows the rest.

    Given the `following` step's values too, it holds `steps` records, `stride` bytes apart, in
    which every word changes by as much from step to step as between those two.
    """

    def __init__(
        self,
        values: Iterable[object],
        locate: Locate | None = None,
        following: Iterable[object] | None = None,
        steps: int = 1,
    ) -> None:
        first, links = _flatten(values, locate)
        self._records = np.array([first] * steps, np.int64)
        self.address, self.stride = self._records.ctypes.data, 8 * len(first)
        numbers = np.arange(steps)[:, None]
        if following is not None:
            self._records += numbers * (np.array(_flatten(following, locate)[0]) - self._records[0])
        if links:
            self._records[:, links] += self.address + self.stride * numbers


def _flatten(values: Iterable[object], locate: Locate | None) -> tuple[list[int], list[int]]:
    """The words, and which of them count bytes from the first."""
    words: list[int] = []
    links: list[int] = []
    tables: deque[tuple[int, Table]] = deque()

    def append(members: Iterable[object]) -> None:
        for value in members:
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
                append(value)

    append(values)
    while tables:
        link, table = tables.popleft()
        links.append(link)
        words[link] = 8 * len(words)
        append(table)
    return words, links
