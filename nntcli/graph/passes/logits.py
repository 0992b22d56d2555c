"""Runs a large output layer and its cross entropy a few rows at a time.

Whole logits would be the largest tensor of a language model by far. Instead, each slice of rows
goes through the products that make its logits, through the loss, and at once through the ops that
read its derivative. Those write their rows of the input's derivative, and add to the gradients.

The slices follow from the number of classes alone, so results do not depend on a memory budget.
"""

from collections.abc import Iterator
from dataclasses import replace

from nntcli.ops.dividing import cut
from nntcli.ops.dtypes import FLOAT32
from nntcli.ops.formula import PRODUCT, Operation, value
from nntcli.ops.gather import Scatter, ScatterAdd
from nntcli.ops.loss import SoftmaxCrossEntropy
from nntcli.ops.map import Map, assign
from nntcli.ops.matmul import MatMul, slice_along
from nntcli.ops.op import Op
from nntcli.ops.reduction import Sum
from nntcli.ops.step import Step
from nntcli.ops.tensor import Role, Tensor, View

SLICE_VALUES = 25 * 2**18
"""The most logits in a slice: 25 MiB of float32, which is 128 rows of GPT-2's vocabulary."""

ROW_MULTIPLE = 16
"""Of a slice's rows. It is also the least, since each slice reads the whole weight."""


def slice_logits(step: Step) -> Step:
    replacements: dict[int, list[Op]] = {}
    for position, op in enumerate(step.ops):
        if isinstance(op, SoftmaxCrossEntropy) and len(_row_slices(op.logits)) > 1:
            replacements |= _slice_around(step, position, op)
    if not replacements:
        return step
    ops = [new for n, op in enumerate(step.ops) for new in replacements.get(n, [op])]
    written = {view.tensor for new in replacements.values() for op in new for view in op.writes}
    gradients = {tensor for tensor in written if tensor.role is Role.GRADIENT}
    return _add_gradients_in_place(step.with_ops(ops), gradients)


def _row_slices(logits: View) -> list[range]:
    rows, classes = logits.shape
    return cut(rows, max(SLICE_VALUES // classes // ROW_MULTIPLE, 1) * ROW_MULTIPLE)


def _slice_around(step: Step, position: int, loss: SoftmaxCrossEntropy) -> dict[int, list[Op]]:
    """By position, the ops that replace the loss and its neighbours. Empty if one cannot."""
    flow, logits, derivative = step.flow, loss.logits, loss.derivative
    producers = {n: step.ops[n] for n in flow.writers[logits.tensor]}
    consumers = {n: step.ops[n] for n in flow.readers[derivative.tensor]} if derivative else {}
    neighbours = producers | consumers
    if not (producers and logits.is_whole and flow.is_private(logits.tensor, position, *producers)):
        return {}
    matrices = [logits, derivative] if derivative else [logits]
    for n, op in neighbours.items():
        others = [view for view in op.reads if view not in matrices + op.writes]
        if not (_can_slice(op, matrices) and flow.stay_unchanged(others, *sorted((n, position)))):
            return {}

    replacements: dict[int, list[Op]] = {n: [] for n in neighbours}
    for n, op in consumers.items():
        if isinstance(op, MatMul) and not op.only_stores:
            # It adds to a value that does not exist yet when the slices run, as with LoRA.
            term = op.out.like(f"{op.out.tensor.name}:term", Role.DERIVATIVE, FLOAT32)
            consumers[n] = replace(op, epilogue=assign(term, PRODUCT))
            replacements[n] = [assign(op.out, value(term) + op.out).placed(op.site)]
    in_order = [*producers.values(), loss, *consumers.values()]
    replacements[position] = [
        sliced for rows in _row_slices(logits) for sliced in _for_rows(in_order, matrices, rows)
    ]
    return replacements


def _can_slice(op: Op, matrices: list[View]) -> bool:
    """Whether it uses the logits or their derivative in a way that `_slice_op` knows."""
    if isinstance(op, Sum):
        classes = matrices[0].shape[1]
        return op.x in matrices and op.out.shape == (classes,) and not op.squared
    if not isinstance(op, MatMul) or not (op.only_stores or _accumulates(op)):
        return False
    letter = _row_letter(op, matrices)
    return letter is not None and (not op.bias or op.out in matrices)


def _row_letter(op: MatMul, matrices: list[View]) -> str | None:
    """The product's name for the rows."""
    for view, letters in zip((op.out, op.a, op.b), op.letters, strict=True):
        if view in matrices:
            return letters[0]
    return None


def _for_rows(ops: list[Op], matrices: list[View], rows: range) -> Iterator[Op]:
    """The ops on those rows alone, whose logits and derivative are small tensors of their own."""
    own = {}
    for matrix in matrices:
        part, tensor = matrix.slice(0, rows), matrix.tensor
        own[part] = part.like(f"{tensor.name}[{rows.start}:{rows.stop}]", tensor.role)
    for op in ops:
        for sliced in _slice_op(op, matrices, rows):
            yield sliced.with_views(lambda view: own.get(view, view)).placed(op.site)


def _slice_op(op: Op, matrices: list[View], rows: range) -> Iterator[Op]:
    """An op that sums over the rows adds to the result of the earlier slices."""
    if isinstance(op, MatMul):
        yield _slice_product(op, matrices, rows)
    elif isinstance(op, Sum) and rows.start == 0:
        yield Sum(op.out, op.x.slice(0, rows))
    elif isinstance(op, Sum):
        term = op.out.like(f"{op.out.tensor.name}:term", Role.DERIVATIVE)
        yield Sum(term, op.x.slice(0, rows))
        yield assign(op.out, value(term) + op.out)
    else:
        assert isinstance(op, SoftmaxCrossEntropy)
        same_for_all_rows = op.class_weights, op.scale
        yield op.with_views(lambda v: v if v in same_for_all_rows else v.slice(0, rows))


def _slice_product(op: MatMul, matrices: list[View], rows: range) -> MatMul:
    letter = _row_letter(op, matrices)
    assert letter
    out_letters = op.letters[0]
    epilogue = op.epilogue.with_views(lambda view: slice_along(view, out_letters, letter, rows))
    op = replace(op.with_factors_sliced(letter, rows), epilogue=epilogue)
    return _accumulating(op) if letter not in out_letters and rows.start else op


def _accumulating(op: MatMul) -> MatMul:
    return replace(op, epilogue=assign(op.out, PRODUCT + op.out))


def _accumulates(op: MatMul) -> bool:
    return op.epilogue.inputs == (op.out,) and op.epilogue.code == _accumulating(op).epilogue.code


def _add_gradients_in_place(step: Step, gradients: set[Tensor]) -> Step:
    """Where another term is added to one of these gradients, makes it in the same tensor.

    The term comes from the embedding of a tied table, or from the next part of a split batch.
    It would otherwise be a second tensor of the weight's size.
    """
    flow = step.flow
    ops = dict(enumerate(step.ops))
    merged: dict[Tensor, Tensor] = {}
    for position, op in enumerate(step.ops):
        terms = [view.tensor for view in op.reads]
        if gradients.isdisjoint(terms) or not _adds_two_tensors(op):
            continue
        first, second = sorted(terms, key=lambda tensor: flow.writers[tensor][0])
        start = flow.writers[second][0]
        if flow.writers[first][-1] >= start:
            continue
        if not all(flow.is_private(term, position, *flow.writers[term]) for term in terms):
            continue
        if adding := _adding_to_output(step.ops[start]):
            ops[start] = adding
            del ops[position]
            total = op.writes[0].tensor
            merged[second] = merged[total] = merged.get(first, first)
            gradients.add(total)
    return step.with_ops([op.with_tensors(merged) for op in ops.values()])


def _adds_two_tensors(op: Op) -> bool:
    """Whether it is total = a + b, on three whole tensors that are alike."""
    if not (isinstance(op, Map) and op.is_flat and len(op.outputs) == 1):
        return False
    operations = [line.operation for line in op.code.lines]
    return (
        operations == [Operation.LOAD, Operation.LOAD, Operation.ADD]
        and all(view.is_whole for view in op.views)
        and len({view.tensor for view in op.views}) == 3
        and len({view.tensor.dtype for view in op.views}) == 1
    )


def _adding_to_output(op: Op) -> Op | None:
    """The op that adds to all of its output instead of overwriting it, if there is one."""
    if isinstance(op, MatMul) and op.only_stores and op.out.is_whole:
        return _accumulating(op)
    if type(op) is Scatter and op.table.is_whole:
        return ScatterAdd(op.table, op.values, op.index, site=op.site)
    return None
