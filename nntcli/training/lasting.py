"""Reads and writes a run's weights and optimizer state between steps, wherever they are kept."""

from nntcli.memory.manager import Manager
from nntcli.ops.tensor import View
from nntcli.weights.values import Array, Block, Values


class ManagedValues(Values):
    """A tensor that is in the weight pool or in the swap file. Take its blocks in order."""

    def __init__(self, manager: Manager, view: View) -> None:
        super().__init__(view.shape, view.tensor.dtype)
        self._manager, self._view = manager, view

    def read(self, block: Block) -> Array:
        is_first = not any(part.start for part in block)
        if is_first:
            with self._manager.present([self._view.tensor], []):
                pass
        return self._window()[block]

    def write(self, block: Block, values: Array) -> None:
        self._window()[block] = values
        is_last = all(part.stop == size for part, size in zip(block, self.shape, strict=False))
        if is_last:
            with self._manager.present([], [self._view.tensor]):
                pass

    def _window(self) -> Array:
        return self._manager.lent_to([self._view.tensor]).array(self._view)
