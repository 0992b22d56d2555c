"""The passes that put the CPU's own ops in the place of those that layers emit."""

from collections.abc import Container, Iterator
from dataclasses import replace

from nntcli.kernels.matmul.schedule import tuned_for_updates
from nntcli.kernels.schedule import schedule_of
from nntcli.ops.map import Map
from nntcli.ops.matmul import MatMul
from nntcli.ops.movement import Transpose
from nntcli.ops.op import Op
from nntcli.ops.packing import packed_reads
from nntcli.ops.step import Step
from nntcli.ops.tensor import Role, Tensor


def expand_ops(step: Step) -> Step:
    """Replaces each op with those that its schedule asks for."""
    updated = {v.tensor for op in step.ops for v in op.writes if v.tensor.role is Role.WEIGHT}
    ops = [part.placed(op.site) for op in step.ops for part in expand(op, updated)]
    return replace(step, ops=ops)


def expand(op: Op, updated_weights: Container[Tensor] = ()) -> Iterator[Op]:
    """The ops that the CPU runs in place of this one."""
    if op.kernel and packed_reads(op):  # an op without a kernel chooses its method first
        from nntcli.kernels.packed.rewriting import rewrite

        for part in rewrite(op):
            yield from expand(part, updated_weights)
        return
    if isinstance(op, MatMul):
        op = tuned_for_updates(op, updated_weights)
    for part in schedule_of(op).expand():
        if op.kernel:
            yield part
        else:  # the schedule has only chosen a method, whose ops have schedules of their own
            yield from expand(part, updated_weights)


def find_transpositions(step: Step) -> Step:
    return step.with_ops(list(map(as_transposition, step.ops)))


def as_transposition(op: Op) -> Op:
    """A copy that transposes, as a `Transpose`: a `Map` would load its values one at a time."""
    if isinstance(op, Map) and op.is_copy:
        transpose = Transpose(*op.outputs, *op.inputs, site=op.site)
        return transpose if transpose.is_possible else op
    return op
