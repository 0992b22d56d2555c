"""Rewrites of a step that remove work. They know ops, and no layer."""

from collections import Counter
from dataclasses import replace

from nntcli.ops.movement import Copy
from nntcli.ops.op import Op
from nntcli.ops.step import Step
from nntcli.ops.tensor import Tensor, View


def make_views(step: Step) -> Step:
    """Where a copy would keep the order of its values, read the original instead."""
    writers = Counter(view.tensor for op in step.ops for view in op.writes.values())
    originals: dict[Tensor, View] = {}

    def resolve(view: View) -> View:
        original = originals.get(view.tensor)
        if original is None:
            return view
        return view._replace(tensor=original.tensor, offset=original.offset + view.offset)

    ops = []
    for op in step.ops:
        op = op.with_views(resolve)
        if isinstance(op, Copy) and writers[op.out.tensor] == 1 and _changes_nothing(op):
            originals[op.out.tensor] = op.source
        else:
            ops.append(op)
    return replace(step, ops=ops, outputs=[resolve(view) for view in step.outputs])


def _changes_nothing(copy: Copy) -> bool:
    # A tensor that outlives the step may be updated while its copy is still needed.
    is_stable = not (copy.source.tensor.outlives_step or copy.out.tensor.outlives_step)
    return is_stable and copy.out.is_whole and copy.source.has_layout(copy.out.memory_order)


def drop_unused(step: Step) -> Step:
    needed = step.results
    kept: list[Op] = []
    for op in reversed(step.ops):
        if any(view.tensor.outlives_step or view.tensor in needed for view in op.writes.values()):
            needed.update(view.tensor for view in op.reads.values())
            kept.append(op)
    return replace(step, ops=kept[::-1])
