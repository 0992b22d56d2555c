"""The backward ops of a list of forward ops, so that most layers describe only their forward pass.

A tensor's derivative has the same layout as the tensor, so one view serves for both. It is a sum
with one term for each op that reads the tensor. The first term is stored, and later ones are added.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import singledispatch

import numpy as np

from nntcli.ops.attention import Attend, AttendDerivative
from nntcli.ops.dtypes import FLOAT32, DType
from nntcli.ops.formula import Formula, Operation, Term, derivatives, in_order, substitute, value
from nntcli.ops.gather import Gather, Scatter
from nntcli.ops.map import Map, assign, assign_all
from nntcli.ops.matmul import MatMul, matmul
from nntcli.ops.op import Op
from nntcli.ops.reduction import Sum
from nntcli.ops.rotary import Rotate
from nntcli.ops.row_norm import NormalizeRows, NormalizeRowsDerivative
from nntcli.ops.rowwise import Softmax, SoftmaxDerivative
from nntcli.ops.scan import Scan, backwards, is_timed
from nntcli.ops.sequence_pooling import PoolSequences, PoolSequencesDerivative
from nntcli.ops.tensor import Role, Tensor, View


def differentiate(
    ops: Sequence[Op], known: Mapping[Tensor, Tensor], wanted: Mapping[Tensor, Tensor]
) -> list[Op]:
    """Returns ops that compute the `wanted` derivatives from the `known` ones.

    Both map a tensor to its derivative. No op may read a tensor whose derivative is known.
    """
    active = _active_tensors(_flattened(ops), set(known), set(wanted))
    # A derivative must start from zero unless its first terms cover it all. A dry run shows that.
    dry_run = _Derivatives(active, {**known, **wanted}, zeroed=set())
    list(_backward_all(ops, dry_run))
    zeroed = {
        tensor for tensor in (active | set(wanted)) - set(known) if not dry_run.is_covered(tensor)
    }
    grads = _Derivatives(active, {**known, **wanted}, zeroed)
    backward = list(_backward_all(ops, grads))
    ordered = [t for t in (*wanted, *grads.tensors) if t in zeroed]
    zeros = [grads.of(tensor.flat) for tensor in dict.fromkeys(ordered)]
    return [*(assign(view, 0) for view in zeros), *backward]


def _flattened(ops: Iterable[Op]) -> list[Op]:
    flat: list[Op] = []
    for op in ops:
        if isinstance(op, Scan):
            flat += [*op.body, *op.body]  # twice, to follow values from one time step to the next
        else:
            flat.append(op)
    return flat


def _active_tensors(ops: list[Op], results: set[Tensor], sources: set[Tensor]) -> set[Tensor]:
    """The tensors on a path from a source to a result."""
    for op in ops:
        if any(view.tensor in sources for view in op.reads):
            sources |= {view.tensor for view in op.writes}
    for op in reversed(ops):
        if any(view.tensor in results for view in op.writes):
            results |= {view.tensor for view in op.reads}
    return sources & results


class _Derivatives:
    """The tensors that hold derivatives, and which parts of them have been written so far."""

    def __init__(
        self, active: set[Tensor], given: dict[Tensor, Tensor], zeroed: set[Tensor]
    ) -> None:
        self._active, self._zeroed = active, zeroed
        self.tensors = given
        self._written: dict[Tensor, list[View]] = defaultdict(list)
        self._overlapped: set[Tensor] = set()

    def wants(self, view: View | None) -> bool:
        return view is not None and view.tensor in self._active

    def of(self, view: View) -> View:
        """The same view of the tensor's derivative."""
        tensor = view.tensor
        if tensor not in self.tensors:
            self.tensors[tensor] = replace(tensor, name=f"{tensor.name}_grad", role=Role.DERIVATIVE)
        return view._replace(tensor=self.tensors[tensor])

    def must_add(self, view: View) -> bool:
        """Whether a term must be added to the view's derivative, and not just stored there.

        Call it once for each term, in the order in which they are written.
        """
        tensor, written = view.tensor, self._written[view.tensor]
        if self.is_covered(tensor) or any(overlap(view, other) for other in written):
            self._overlapped.add(tensor)
        if tensor in self._overlapped or tensor in self._zeroed:
            return True
        written.append(view)
        return False

    def is_covered(self, tensor: Tensor) -> bool:
        return sum(view.size for view in self._written[tensor]) == tensor.size

    def accumulated(self, view: View, term: Term) -> Formula:
        """The new value of the view's derivative, with this term."""
        return value(term) + self.of(view) if self.must_add(view) else value(term)

    def new_term(self, view: View, dtype: DType = FLOAT32) -> View:
        """A new tensor for a term of the view's derivative."""
        return view.like(f"{view.tensor.name}_share", Role.DERIVATIVE, dtype)

    def add(self, view: View, term: Term) -> Op:
        return assign(self.of(view), self.accumulated(view, term))

    def add_sum(self, view: View, terms: View) -> Iterator[Op]:
        """Adds the sum of `terms` along the axes on which the view was broadcast."""
        summed = self.new_term(view)
        yield Sum(summed, terms)
        yield self.add(view, summed)


def overlap(a: View, b: View) -> bool:
    """Whether two views have an element in common."""

    def as_array(view: View) -> np.ndarray:
        # NumPy only compares the addresses, so the array needs no memory behind it.
        start = np.lib.stride_tricks.as_strided(origin, (view.offset + 1,), (1,))[-1:]
        return np.lib.stride_tricks.as_strided(start, view.shape, view.strides)

    origin = np.empty(1, np.uint8)
    return a.tensor is b.tensor and bool(np.shares_memory(as_array(a), as_array(b)))


def _backward_all(ops: Sequence[Op], grads: _Derivatives) -> Iterator[Op]:
    for op in reversed(ops):
        if any(map(grads.wants, op.writes)) and any(map(grads.wants, op.reads)):
            yield from _backward(op, grads)


@singledispatch
def _backward(op: Op, grads: _Derivatives) -> Iterator[Op]:
    raise NotImplementedError(f"{type(op).__name__} has no derivative; its layer must give one")


@_backward.register
def _(op: Map, grads: _Derivatives) -> Iterator[Op]:
    results = list(zip(op.formulas, op.outputs, strict=True))
    found = derivatives(
        (formula, value(grads.of(out))) for formula, out in results if grads.wants(out)
    )
    loads = [
        part for part in in_order(op.formulas) if part in found and part.operation is Operation.LOAD
    ]
    # The forward results are in memory, so they are read and not computed again.
    stored = {formula: value(out) for formula, out in results if formula.operands}
    terms = substitute((found[load] for load in loads), stored)

    maps: list[dict[View, Term]] = [{}]  # outputs of one Map must not overlap
    sums: list[tuple[View, View]] = []
    for load, term in zip(loads, terms, strict=True):
        view = load.leaf
        if not (isinstance(view, View) and grads.wants(view)):
            continue
        if view.unrepeated.size == view.size:
            target, term = grads.of(view), grads.accumulated(view, term)
        else:
            target = grads.new_term(op.outputs[0])
            sums.append((view.unrepeated, target))
        if not term.operands:
            yield assign(target, term)  # a plain copy, which a later pass may turn into a view
        elif any(overlap(target, other) for other in maps[-1]):
            maps.append({target: term})
        else:
            maps[-1][target] = term
    yield from map(assign_all, filter(None, maps))
    for view, unsummed in sums:
        yield from grads.add_sum(view, unsummed)


@_backward.register
def _(op: MatMul, grads: _Derivatives) -> Iterator[Op]:
    # With `accumulate`, the output's earlier value has the same derivative, so it needs no op.
    (out, a, b), dy = op.letters, grads.of(op.out)
    if grads.wants(op.b):
        yield matmul(
            f"{b} <- {a}, {out}", grads.of(op.b), op.a, dy, accumulate=grads.must_add(op.b)
        )
    if op.bias and grads.wants(op.bias):
        yield from grads.add_sum(op.bias, dy)
    if grads.wants(op.a):
        yield matmul(
            f"{a} <- {out}, {b}", grads.of(op.a), dy, op.b, accumulate=grads.must_add(op.a)
        )


@_backward.register
def _(op: Sum, grads: _Derivatives) -> Iterator[Op]:
    dy = value(grads.of(op.out))
    yield grads.add(op.x, dy * op.x * 2 if op.squared else dy)


@_backward.register
def _(op: Softmax, grads: _Derivatives) -> Iterator[Op]:
    dx = op.x.like(f"{op.x.tensor.name}_share", Role.DERIVATIVE)
    yield SoftmaxDerivative(dx, grads.of(op.y), op.y)
    yield grads.add(op.x, dx)


@_backward.register
def _(op: Attend, grads: _Derivatives) -> Iterator[Op]:
    inputs = op.query, op.key, op.value
    dq, dk, dv = terms = [grads.new_term(view, view.tensor.dtype) for view in inputs]
    results = op.out, op.statistics, grads.of(op.out)
    scoring = op.mask, op.noise, op.scoring
    yield AttendDerivative(*inputs, *scoring, *results, dq, dk, dv, starts=op.starts)
    for view, term in zip(inputs, terms, strict=True):
        if grads.wants(view):
            yield grads.add(view, term)


@_backward.register
def _(op: Rotate, grads: _Derivatives) -> Iterator[Op]:
    dx = grads.new_term(op.x, op.x.tensor.dtype)
    yield Rotate(dx, grads.of(op.y), op.positions, op.frequencies, -op.direction)
    yield grads.add(op.x, dx)


@_backward.register
def _(op: NormalizeRows, grads: _Derivatives) -> Iterator[Op]:
    assert op.gamma, "only an input is normalized without gains"
    dx = grads.new_term(op.x, op.x.tensor.dtype)
    dgamma, dbeta = (
        grads.new_term(view) if view and grads.wants(view) else None for view in (op.gamma, op.beta)
    )
    yield NormalizeRowsDerivative(
        dx, dgamma, dbeta, grads.of(op.y), op.x, op.gamma, op.epsilon, op.centres
    )
    for view, term in ((op.gamma, dgamma), (op.beta, dbeta), (op.x, dx)):
        if view and term and grads.wants(view):
            yield grads.add(view, term)


@_backward.register
def _(op: PoolSequences, grads: _Derivatives) -> Iterator[Op]:
    dx = grads.new_term(op.x, op.x.tensor.dtype)
    yield PoolSequencesDerivative(dx, grads.of(op.y), op.starts, op.pooling)
    yield grads.add(op.x, dx)


@_backward.register
def _(op: Gather, grads: _Derivatives) -> Iterator[Op]:
    if grads.wants(op.table):
        sums = grads.new_term(op.table)
        yield Scatter(sums, grads.of(op.out), op.index)
        yield grads.add(op.table, sums)


@_backward.register
def _(op: Scan, grads: _Derivatives) -> Iterator[Op]:
    """A scan backwards in time. Each weight's gradient is one product over all steps, after it."""
    body, after = [], []
    for inner in _backward_all(op.body, grads):
        if is_timed(inner.writes[0]):
            body.append(inner.with_views(backwards))
        else:
            after.append(inner)
    yield Scan(tuple(body))
    yield from after
