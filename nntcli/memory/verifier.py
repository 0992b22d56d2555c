"""Checks a plan by playing its step through. It shares no reasoning with the planner."""

from bisect import bisect_left
from collections.abc import Mapping
from math import inf

from nntcli.kernels.schedule import schedule_of
from nntcli.ops.op import Op, Phase
from nntcli.ops.step import Step
from nntcli.ops.swap import SwapIn, SwapOut
from nntcli.ops.tensor import Role, Tensor, View


class UnsafePlanError(AssertionError):
    """A fault in nntcli, not in the user's model."""


def verify(step: Step, offsets: Mapping[Tensor, int], arena_bytes: int, workspace: Tensor) -> None:
    arena = _SharedMemory(offsets, arena_bytes)
    updated: set[Tensor] = set()
    for view in step.placeholders:
        arena.write(view.tensor)
    for view in step.placeholders:
        arena.read(view.tensor, "the start of the step")
    for op in step.ops:
        for view in op.views:
            _check_bounds(view)
        for view in op.reads:
            if _original(view.tensor) in updated and not isinstance(op, SwapOut):
                raise UnsafePlanError(f"{op.site} reads {view.tensor.name} after its update")
            arena.read(view.tensor, op.site)
        _play_writes(op, arena, [workspace] if schedule_of(op).workspace_bytes else [])
        if op.site.phase is Phase.APPLY_GRADIENT:
            updated.update(_original(v.tensor) for v in op.writes if v.tensor.role is Role.WEIGHT)
    for tensor in step.results:
        arena.read(tensor, "the end of the step")
    if any(isinstance(op, SwapIn) for op in step.ops):
        _check_write_backs(step)


def verify_swap_file(step: Step, offsets: Mapping[Tensor, int]) -> None:
    """No tensor in the file is overwritten before it is read back."""
    file = _SharedMemory(offsets, inf)
    for op in step.ops:
        if isinstance(op, SwapOut):
            file.write(op.place.tensor)
        elif isinstance(op, SwapIn):
            file.read(op.place.tensor, op.site)


def _original(tensor: Tensor) -> Tensor:
    return tensor.original or tensor


def _check_write_backs(step: Step) -> None:
    """What is changed in the arena must reach the file before it is read from there again."""
    changed = {view.tensor for view in step.placeholders}
    for op in step.ops:
        if isinstance(op, SwapOut):
            changed.discard(_original(op.source.tensor))
        elif isinstance(op, SwapIn) and _original(op.out.tensor) in changed:
            raise UnsafePlanError(f"{op.site} reads an old {op.out.tensor.name} from the file")
        elif op.site.phase is not Phase.SWAP:
            changed.update(_original(v.tensor) for v in op.writes if not v.tensor.outlives_step)
    for tensor in changed:
        if tensor.outlives_step:
            raise UnsafePlanError(f"the new {tensor.name} never reaches the file")


def _play_writes(op: Op, arena: "_SharedMemory", scratch: list[Tensor]) -> None:
    written = [view.tensor for view in op.writes] + scratch
    for tensor in written:
        arena.write(tensor)
    # While the op runs, all its tensors must be intact, except an input that it updates in place.
    start = arena.offsets.get(written[0])
    in_place = [tensor for tensor in op.overwritable if arena.offsets.get(tensor) == start]
    for tensor in [view.tensor for view in op.reads] + written:
        if tensor not in in_place:
            arena.read(tensor, op.site)


def _check_bounds(view: View) -> None:
    lowest, highest = view.reach
    if view.size and not 0 <= lowest <= highest < view.tensor.size:
        raise UnsafePlanError(f"a view reaches outside {view.tensor.name}")


class _SharedMemory:
    """Knows which tensors' values are intact: a write destroys whatever it overlaps."""

    def __init__(self, offsets: Mapping[Tensor, int], size: float) -> None:
        self.offsets, self._size = offsets, size
        self._by_address: list[Tensor] = []
        self._intact: set[Tensor] = set()
        self._overwritten_by: dict[Tensor, Tensor] = {}

    def read(self, tensor: Tensor, reader: object) -> None:
        if self._is_safe(tensor):
            return
        other = self._overwritten_by.get(tensor)
        fault = f"{other.name} overlaps it" if other else "nothing has written it"
        raise UnsafePlanError(f"{reader} needs {tensor.name}, but {fault}")

    def write(self, tensor: Tensor) -> None:
        if self._is_safe(tensor):
            return
        if tensor in self._overwritten_by:  # it is written in parts, and an earlier part is lost
            self.read(tensor, "a later write")
        start, end = self.offsets[tensor], self.offsets[tensor] + tensor.bytes
        if not 0 <= start <= end <= self._size:
            raise UnsafePlanError(f"{tensor.name} lies outside the arena")
        low = bisect_left(self._by_address, start + 1, key=lambda t: self.offsets[t] + t.bytes)
        high = bisect_left(self._by_address, end, key=self.offsets.__getitem__)
        for other in self._by_address[low:high]:
            self._intact.remove(other)
            self._overwritten_by[other] = tensor
        self._by_address[low:high] = [tensor]
        self._intact.add(tensor)

    def _is_safe(self, tensor: Tensor) -> bool:
        """Whether it is intact here, or has a place of its own elsewhere."""
        return tensor in self._intact or (tensor.outlives_step and tensor not in self.offsets)
