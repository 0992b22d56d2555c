"""Folds an op into the one that makes its input, so that the tensor between them never exists."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from nntcli.ops.elementwise import Activate, Activation
from nntcli.ops.matmul import MatMul
from nntcli.ops.op import Op
from nntcli.ops.step import Step
from nntcli.ops.tensor import Tensor, View
from nntcli.ops.update import ApplyGradient

Edits = dict[Op, Op | None]
"""Each op's replacement; None removes it."""


def fuse(step: Step) -> Step:
    for rule in (_fuse_activation, _fuse_update):
        flow, edits = _Flow(step), Edits()
        for op in step.ops:
            edits |= rule(op, flow)
        step = replace(step, ops=[new for op in step.ops if (new := edits.get(op, op))])
    return step


class _Flow:
    def __init__(self, step: Step) -> None:
        self._results = step.results
        self._readers: dict[Tensor, list[Op]] = defaultdict(list)
        self._writers: dict[Tensor, list[Op]] = defaultdict(list)
        for op in step.ops:
            for view in op.reads.values():
                self._readers[view.tensor].append(op)
            for view in op.writes.values():
                self._writers[view.tensor].append(op)

    def private_writers(self, view: View) -> list[Op]:
        """The ops that write a view, if it is a whole tensor with a single reader; else none."""
        tensor = view.tensor
        is_private = len(self._readers[tensor]) == 1 and tensor not in self._results
        return self._writers[tensor] if is_private and view.is_whole else []


def _fuse_activation(op: Op, flow: _Flow) -> Edits:
    """Any op with an `activation` field can apply one to its results."""
    if not isinstance(op, Activate):
        return {}
    writers = flow.private_writers(op.x)
    if not writers or any(getattr(w, "activation", None) is not Activation.NONE for w in writers):
        return {}

    def retarget(view: View) -> View:
        return view._replace(tensor=op.y.tensor) if view.tensor is op.x.tensor else view

    activation: dict[str, Any] = {"activation": op.function}
    return {op: None} | {w: replace(w.with_views(retarget), **activation) for w in writers}


def _fuse_update(op: Op, flow: _Flow) -> Edits:
    """The product takes the update's place in the order: after the weight's last read."""
    if not isinstance(op, ApplyGradient):
        return {}
    match flow.private_writers(op.gradient):
        case [MatMul() as product] if not any(
            v.tensor.outlives_step for v in product.reads.values()
        ):
            fused = replace(
                product,
                site=op.site,
                out=product.out._replace(tensor=op.weight.tensor),
                coefficients=op.coefficients,
                decay=op.decay,
                first_moment=op.first_moment,
                second_moment=op.second_moment,
            )
            return {product: None, op: fused}
    return {}
