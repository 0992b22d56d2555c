"""The passes that put the CPU's own ops in the place of those that layers emit."""

from dataclasses import replace

from nntcli.kernels.matmul.schedule import tuned_for_updates
from nntcli.kernels.schedule import schedule_of
from nntcli.ops.map import Map
from nntcli.ops.matmul import MatMul
from nntcli.ops.movement import Transpose
from nntcli.ops.op import Op
from nntcli.ops.step import Step
from nntcli.ops.tensor import Role


def expand_ops(step: Step) -> Step:
    """Replaces each op with those that its schedule asks for."""
    updated = {v.tensor for op in step.ops for v in op.writes if v.tensor.role is Role.WEIGHT}
    ops: list[Op] = []
    for op in step.ops:
        tuned = tuned_for_updates(op, updated) if isinstance(op, MatMul) else op
        ops += [part.placed(op.site) for part in schedule_of(tuned).expand()]
    return replace(step, ops=ops)


def find_transpositions(step: Step) -> Step:
    return step.with_ops(list(map(as_transposition, step.ops)))


def as_transposition(op: Op) -> Op:
    """If it is one: a `Map` would fetch those values one at a time."""
    if isinstance(op, Map) and op.is_copy:
        transpose = Transpose(*op.outputs, *op.inputs, site=op.site)
        return transpose if transpose.is_possible else op
    return op
