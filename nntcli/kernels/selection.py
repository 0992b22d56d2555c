"""The passes that put the CPU's own ops in the place of those that layers emit."""

from dataclasses import replace

from nntcli.kernels.schedule import schedule_of
from nntcli.ops.map import Map
from nntcli.ops.matmul import MatMul
from nntcli.ops.movement import Transpose
from nntcli.ops.op import Op
from nntcli.ops.step import Step
from nntcli.ops.tensor import Role


def expand_ops(step: Step) -> Step:
    updated = {v.tensor for op in step.ops for v in op.writes if v.tensor.role is Role.WEIGHT}
    informed = (
        replace(op, is_b_updated=True) if isinstance(op, MatMul) and op.b.tensor in updated else op
        for op in step.ops
    )
    ops = [part.placed(op.site) for op in informed for part in schedule_of(op).expand()]
    return replace(step, ops=ops)


def find_transpositions(step: Step) -> Step:
    return step.with_ops(list(map(as_transposition, step.ops)))


def as_transposition(op: Op) -> Op:
    """If it is one: a `Map` would fetch those values one at a time."""
    if isinstance(op, Map) and op.is_copy:
        transpose = Transpose(*op.outputs, *op.inputs, site=op.site)
        return transpose if transpose.is_possible else op
    return op
