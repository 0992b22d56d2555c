"""The backward ops of a list of forward ops, so that most layers describe only their forward pass.

A tensor's derivative is a tensor laid out alike, so a view of the one is also a view of the other.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import singledispatch

import numpy as np

from nntcli.ops.attention import Attend, AttendDerivative
from nntcli.ops.dtypes import FLOAT32
from nntcli.ops.formula import Formula, Operation, Term, derivatives, in_order, substitute, value
from nntcli.ops.gather import Gather, Scatter
from nntcli.ops.map import Map, assign, assign_all
from nntcli.ops.matmul import MatMul, matmul
from nntcli.ops.op import Op
from nntcli.ops.reduction import Sum
from nntcli.ops.rowwise import Softmax, SoftmaxDerivative
from nntcli.ops.scan import Scan, backwards, is_timed
from nntcli.ops.tensor import Role, Tensor, View


def differentiate(
    ops: Sequence[Op], known: Mapping[Tensor, Tensor], wanted: Mapping[Tensor, Tensor]
) -> list[Op]:
    """Ops that write the `wanted` derivatives, from `known` ones of tensors that no op reads."""
    active = _active_tensors(_flattened(ops), set(known), set(wanted))
    # A dry run shows which views of each derivative are written, and so which must start from zero.
    rehearsal = _Ledger(active, {**known, **wanted}, zeroed=set())
    list(_backward_all(ops, rehearsal))
    zeroed = {
        tensor for tensor in (active | set(wanted)) - set(known) if not rehearsal.is_covered(tensor)
    }
    ledger = _Ledger(active, {**known, **wanted}, zeroed)
    backward = list(_backward_all(ops, ledger))
    ordered = [t for t in (*wanted, *ledger.derivatives) if t in zeroed]
    zeros = [ledger.of(tensor.flat) for tensor in dict.fromkeys(ordered)]
    return [*(assign(view, 0) for view in zeros), *backward]


def _flattened(ops: Iterable[Op]) -> list[Op]:
    # Twice, for what one step hands to the next.
    return [inner for op in ops for inner in (op.body * 2 if isinstance(op, Scan) else (op,))]


def _active_tensors(ops: list[Op], results: set[Tensor], sources: set[Tensor]) -> set[Tensor]:
    """Those on a path from a source to a result."""
    for op in ops:
        if any(view.tensor in sources for view in op.reads):
            sources |= {view.tensor for view in op.writes}
    for op in reversed(ops):
        if any(view.tensor in results for view in op.writes):
            results |= {view.tensor for view in op.reads}
    return sources & results


class _Ledger:
    """Keeps the derivatives, and knows whether a share is the first to reach its place."""

    def __init__(
        self, active: set[Tensor], given: dict[Tensor, Tensor], zeroed: set[Tensor]
    ) -> None:
        self._active, self._zeroed = active, zeroed
        self.derivatives = given
        self._first_shares: dict[Tensor, list[View]] = defaultdict(list)
        self._overlapped: set[Tensor] = set()

    def wants(self, view: View | None) -> bool:
        return view is not None and view.tensor in self._active

    def of(self, view: View) -> View:
        tensor = view.tensor
        if tensor not in self.derivatives:
            self.derivatives[tensor] = replace(
                tensor, name=f"{tensor.name}_grad", role=Role.DERIVATIVE
            )
        return view._replace(tensor=self.derivatives[tensor])

    def must_add(self, view: View) -> bool:
        """Call it once for each share, in the order that they are written."""
        tensor, firsts = view.tensor, self._first_shares[view.tensor]
        if self.is_covered(tensor) or any(overlap(view, other) for other in firsts):
            self._overlapped.add(tensor)
        if tensor in self._overlapped or tensor in self._zeroed:
            return True
        firsts.append(view)
        return False

    def is_covered(self, tensor: Tensor) -> bool:
        return sum(view.size for view in self._first_shares[tensor]) == tensor.size

    def settled(self, view: View, share: Term) -> Formula:
        return value(share) + self.of(view) if self.must_add(view) else value(share)

    def room_for(self, view: View) -> View:
        """A new tensor for a share of the view's derivative."""
        return view.like(f"{view.tensor.name}_share", Role.DERIVATIVE, FLOAT32)

    def credit(self, view: View, share: Term) -> Op:
        return assign(self.of(view), self.settled(view, share))

    def credit_sum(self, view: View, shares: View) -> Iterator[Op]:
        summed = self.room_for(view)
        yield Sum(summed, shares)
        yield self.credit(view, summed)


def overlap(a: View, b: View) -> bool:
    def places(view: View) -> np.ndarray:
        # Addresses only: none of this is read.
        start = np.lib.stride_tricks.as_strided(origin, (view.offset + 1,), (1,))[-1:]
        return np.lib.stride_tricks.as_strided(start, view.shape, view.strides)

    origin = np.empty(1, np.uint8)
    return a.tensor is b.tensor and bool(np.shares_memory(places(a), places(b)))


def _backward_all(ops: Sequence[Op], ledger: _Ledger) -> Iterator[Op]:
    for op in reversed(ops):
        if any(map(ledger.wants, op.writes)) and any(map(ledger.wants, op.reads)):
            yield from _backward(op, ledger)


@singledispatch
def _backward(op: Op, ledger: _Ledger) -> Iterator[Op]:
    raise NotImplementedError(f"{type(op).__name__} has no derivative; its layer must give one")


@_backward.register
def _(op: Map, ledger: _Ledger) -> Iterator[Op]:
    results = list(zip(op.formulas, op.outputs, strict=True))
    found = derivatives(
        (formula, value(ledger.of(out))) for formula, out in results if ledger.wants(out)
    )
    loads = [
        part for part in in_order(op.formulas) if part in found and part.operation is Operation.LOAD
    ]
    stored = {formula: value(out) for formula, out in results if formula.operands}
    shares = substitute((found[load] for load in loads), stored)

    passes: list[dict[View, Term]] = [{}]
    sums: list[tuple[View, View]] = []
    for load, share in zip(loads, shares, strict=True):
        view = load.leaf
        if not (isinstance(view, View) and ledger.wants(view)):
            continue
        if view.unrepeated.size == view.size:
            target, share = ledger.of(view), ledger.settled(view, share)
        else:
            target = ledger.room_for(op.outputs[0])
            sums.append((view.unrepeated, target))
        if not share.operands:
            yield assign(target, share)  # alone, so that it can become a view
        elif any(overlap(target, other) for other in passes[-1]):
            passes.append({target: share})
        else:
            passes[-1][target] = share
    yield from map(assign_all, filter(None, passes))
    for view, spread in sums:
        yield from ledger.credit_sum(view, spread)


@_backward.register
def _(op: MatMul, ledger: _Ledger) -> Iterator[Op]:
    # If it accumulates, the earlier value has the same derivative as the sum, in the same place.
    (out, a, b), dy = op.letters, ledger.of(op.out)
    if ledger.wants(op.b):
        yield matmul(
            f"{b} <- {a}, {out}", ledger.of(op.b), op.a, dy, accumulate=ledger.must_add(op.b)
        )
    if op.bias and ledger.wants(op.bias):
        yield from ledger.credit_sum(op.bias, dy)
    if ledger.wants(op.a):
        yield matmul(
            f"{a} <- {out}, {b}", ledger.of(op.a), dy, op.b, accumulate=ledger.must_add(op.a)
        )


@_backward.register
def _(op: Sum, ledger: _Ledger) -> Iterator[Op]:
    dy = value(ledger.of(op.out))
    yield ledger.credit(op.x, dy * op.x * 2 if op.squared else dy)


@_backward.register
def _(op: Softmax, ledger: _Ledger) -> Iterator[Op]:
    dx = op.x.like(f"{op.x.tensor.name}_share", Role.DERIVATIVE)
    yield SoftmaxDerivative(dx, ledger.of(op.y), op.y)
    yield ledger.credit(op.x, dx)


@_backward.register
def _(op: Attend, ledger: _Ledger) -> Iterator[Op]:
    factors = op.query, op.key, op.value
    dq, dk, dv = shares = [ledger.room_for(view) for view in factors]
    results = op.out, op.statistics, ledger.of(op.out)
    yield AttendDerivative(*factors, op.mask, op.noise, op.scoring, *results, dq, dk, dv)
    for view, share in zip(factors, shares, strict=True):
        if ledger.wants(view):
            yield ledger.credit(view, share)


@_backward.register
def _(op: Gather, ledger: _Ledger) -> Iterator[Op]:
    if ledger.wants(op.table):
        sums = ledger.room_for(op.table)
        yield Scatter(sums, ledger.of(op.out), op.index)
        yield ledger.credit(op.table, sums)


@_backward.register
def _(op: Scan, ledger: _Ledger) -> Iterator[Op]:
    """Backwards in time. The weights' gradients wait until the end, and are one product each."""
    body, after = [], []
    for inner in _backward_all(op.body, ledger):
        if not is_timed(inner.writes[0]):
            after.append(inner)
            continue
        body.append(inner.with_views(backwards))
    yield Scan(tuple(body))
    yield from after
