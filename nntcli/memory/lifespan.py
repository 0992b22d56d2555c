"""When each tensor of a step is alive. Nothing is declared: it follows from the ops."""

from typing import NamedTuple

from nntcli.ops.step import Step
from nntcli.ops.swap import SwapIn, SwapOut
from nntcli.ops.tensor import Role, Tensor


class TensorLifespan(NamedTuple):
    """The first and the last op during which the tensor must keep its place."""

    first: int
    last: int


def derive_lifespans(step: Step) -> dict[Tensor, TensorLifespan]:
    """The lifespans of the tensors in the arena, in order of first use."""
    first = {view.tensor: 0 for view in step.placeholders}
    last = dict(first)
    for index, op in enumerate(step.ops):
        for view in op.views:
            if not view.tensor.outlives_step:
                first.setdefault(view.tensor, index)
                last[view.tensor] = index
    last |= dict.fromkeys(step.results, max(len(step.ops) - 1, 0))
    return {tensor: TensorLifespan(index, last[tensor]) for tensor, index in first.items()}


def swap_file_lifespans(step: Step) -> dict[Tensor, TensorLifespan]:
    """Of the places in the swap file that hold the step's own tensors for a while."""
    first: dict[Tensor, int] = {}
    last: dict[Tensor, int] = {}
    for index, op in enumerate(step.ops):
        if isinstance(op, SwapOut) and op.place.tensor.role is Role.SWAPPED:
            first.setdefault(op.place.tensor, index)
        if isinstance(op, SwapIn | SwapOut):
            last[op.place.tensor] = index
    return {tensor: TensorLifespan(index, last[tensor]) for tensor, index in first.items()}
