"""Reads and writes a run's weights and optimizer state between steps, wherever they are kept."""

import numpy as np

from nntcli.memory.manager import Manager
from nntcli.ops.tensor import View
from nntcli.weights.values import Array, Block, Values


class ManagedValues(Values):
    """A tensor that is in the weight pool or in the swap file. Take its blocks in order.

    In the swap file, a block of a row-major tensor is a run of bytes, and is moved by itself. A
    tensor in another layout, such as a filter, passes through the arena whole.
    """

    def __init__(self, manager: Manager, view: View) -> None:
        super().__init__(view.shape, view.tensor.dtype)
        self._manager, self._view = manager, view
        self._is_swapped = manager.layout.is_in_swap_file(view.tensor)

    def read(self, block: Block) -> Array:
        return self.dtype.decode(self._read_stored(block))

    def write(self, block: Block, values: Array) -> None:
        self._write_stored(block, self.dtype.encode(values))

    def _read_stored(self, block: Block) -> Array:
        if self._is_swapped and self._view.is_row_major:
            part = part_of(self._view, block)
            values = np.empty(part.shape, self.dtype.numpy)
            self._manager.read_swapped(part, values)
            return values
        is_first = not any(part.start for part in block)
        if self._is_swapped and is_first:
            self._manager.read_swapped(self._view, self._window(self._view.tensor.flat))
        return self._window(self._view)[block]

    def _write_stored(self, block: Block, values: Array) -> None:
        if self._is_swapped and self._view.is_row_major:
            self._manager.write_swapped(part_of(self._view, block), np.ascontiguousarray(values))
            return
        self._window(self._view)[block] = values
        is_last = all(part.stop == size for part, size in zip(block, self.shape, strict=False))
        if self._is_swapped and is_last:
            self._manager.write_swapped(self._view, self._window(self._view.tensor.flat))

    def _window(self, view: View) -> Array:
        return self._manager.array_between_steps(view)


def part_of(view: View, block: Block) -> View:
    for axis, part in enumerate(block):
        view = view.slice(axis, range(part.start, part.stop))
    return view
