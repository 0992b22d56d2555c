"""Removes copies that a view can replace, ops that repeat others, and those that are not needed."""

from dataclasses import fields, replace

from nntcli.ops.controls import BAD_INDEX
from nntcli.ops.map import Map
from nntcli.ops.op import Op
from nntcli.ops.step import Step
from nntcli.ops.tensor import Role, Tensor, View

ANY_RESULT = Tensor("result", 0, Role.VIRTUAL)


def make_views(step: Step) -> Step:
    """Where a copy would keep the order and type of its values, later ops read the original."""
    flow = step.flow
    originals: dict[Tensor, View] = {}

    def resolve(view: View) -> View:
        original = originals.get(view.tensor)
        if original is None:
            return view
        return view._replace(tensor=original.tensor, offset=original.offset + view.offset)

    ops = []
    for position, op in enumerate(step.ops):
        if any(view.tensor in originals for view in op.reads):
            op = op.with_views(resolve)
        if isinstance(op, Map) and op.is_copy:
            (out,), (source,) = op.outputs, op.inputs
            is_alike = (
                out.is_whole and source.walks_like(out) and out.tensor.dtype == source.tensor.dtype
            )
            is_temporary = not (out.tensor.outlives_step or source.tensor.outlives_step)
            if (
                is_alike
                and is_temporary
                and flow.writers[out.tensor] == [position]
                and flow.stay_unchanged([source], position, len(step.ops))
            ):
                originals[out.tensor] = source
                continue
        ops.append(op)
    return replace(step, ops=ops, outputs=[resolve(view) for view in step.outputs])


def share_results(step: Step) -> Step:
    """So an input is quantized only once for the query, the key and the value, for example."""
    firsts: dict[tuple[object, ...], int] = {}
    shared: dict[Tensor, Tensor] = {}
    ops = []
    for position, op in enumerate(step.ops):
        if op.is_shareable:
            work = _work_of(op)
            first = firsts.get(work)
            if first is not None and step.flow.stay_unchanged(op.reads, first, position):
                shared[op.writes[0].tensor] = step.ops[first].writes[0].tensor
                continue
            firsts[work] = position
        ops.append(op.with_tensors(shared) if shared else op)
    return step.with_ops(ops)


def _work_of(op: Op) -> tuple[object, ...]:
    """It is equal for ops that differ only in their site, and in the tensor that they write."""
    unnamed = op.with_tensors({op.writes[0].tensor: ANY_RESULT})
    return type(op), *(getattr(unnamed, each.name) for each in fields(op) if each.name != "site")


def drop_unused(step: Step) -> Step:
    """Keeps the ops that the results, or the state that outlives the step, depend on."""
    needed = step.results
    kept: list[Op] = []
    for op in reversed(step.ops):
        if any(view.tensor in needed or _is_state(view) for view in op.writes):
            needed.update(view.tensor for view in op.reads)
            kept.append(op)
    return replace(step, ops=kept[::-1])


def _is_state(view: View) -> bool:
    # A lookup may report a bad index, but that is no reason to run it.
    return view.tensor.outlives_step and view != BAD_INDEX
