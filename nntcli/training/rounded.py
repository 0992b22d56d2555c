"""Fills the weights that a run holds in bfloat16 or in a quantized type.

Their float values are never in memory whole. They come a slice at a time, from a file or from the
weight's initializer, and a save reads them from there again.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nntcli.engine import Engine
from nntcli.layers.weight import Weight
from nntcli.memory.manager import Manager
from nntcli.memory.pool import allocate_each
from nntcli.ops.controls import CLOCK
from nntcli.ops.dtypes import FLOAT32
from nntcli.ops.tensor import Role, Tensor, View, new_tensor
from nntcli.training.lasting import part_of
from nntcli.weights.packing import pack_weight, unpack_weight
from nntcli.weights.values import Array, Block, Values


class PackedValues(Values):
    """A packed weight. Each of its chunks is in the weight pool or in the swap file."""

    def __init__(self, manager: Manager, weight: Weight) -> None:
        super().__init__(weight.view.shape, weight.view.tensor.dtype)
        self._manager, self._weight = manager, weight

    def read(self, block: Block) -> Array:
        return unpack_weight(self._weight.view, block, self._read_part)

    def copy_from(self, source: Values) -> None:
        parts = pack_weight(self._weight.view, source)
        for tensor, own_parts in groupby(parts, key=lambda each: each[0].tensor):
            self._fill(tensor, own_parts)
        if squares := self._weight.squares:
            self._manager.weight_pool.array(squares)[:] = source.sum_of_squares()

    def _read_part(self, part: View) -> NDArray[Any]:
        if not self._manager.layout.is_in_swap_file(part.tensor):
            return self._manager.weight_pool.array(part)
        contents = np.empty(part.shape, part.tensor.dtype.numpy)
        for place, values in _without_gaps(part, contents):
            self._manager.read_swapped(place, values)
        return contents

    def _fill(self, tensor: Tensor, parts: Iterable[tuple[View, NDArray[Any]]]) -> None:
        """One that is in the swap file is put together in the arena, and then written at once."""
        for part, contents in parts:
            self._manager.array_between_steps(part)[...] = contents
        if self._manager.layout.is_in_swap_file(tensor):
            self._manager.write_swapped(tensor.flat, self._manager.array_between_steps(tensor.flat))


def _without_gaps(part: View, contents: NDArray[Any]) -> Iterator[tuple[View, NDArray[Any]]]:
    """The part and its contents, whole if they are consecutive in the file, or else by rows."""
    if part.is_row_major:
        yield part, contents
        return
    for number, row in enumerate(contents):
        yield part.slice(0, range(number, number + 1)), row


class InitialValues(Values):
    """What a weight's initializer gives in float32. Each block is computed when it is read."""

    def __init__(self, engine: Engine, weight: Weight, clock: NDArray[Any]) -> None:
        super().__init__(weight.view.shape, FLOAT32)
        self._engine, self._initializer, self._clock = engine, weight.initialize(), clock.copy()

    def read(self, block: Block) -> Array:
        (whole,) = self._initializer.writes
        out = new_tensor(whole.tensor.name, part_of(whole, block).shape, Role.WORKSPACE)
        op = self._initializer.with_views(lambda v: out if v == whole else part_of(v, block))
        memory = allocate_each([out.tensor, CLOCK.tensor])
        memory.array(CLOCK)[:] = self._clock
        self._engine.load_ops([op], memory).run()
        return memory.array(out)
