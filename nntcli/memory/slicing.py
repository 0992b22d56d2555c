"""Cuts large weight matrices into slices, so that no op needs a whole one in memory.

A weight's gradient, moments and copies are cut with it. Each slice becomes a tensor of its
own, and each op that used the weight becomes one op for each slice. Every sum keeps its order, so
the results have the same bits.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from nntcli.kernels.matmul.slicing import block_starts, slice_product
from nntcli.ops.dividing import even_share
from nntcli.ops.gather import Gather, Scatter
from nntcli.ops.map import Map
from nntcli.ops.matmul import MatMul
from nntcli.ops.op import Op
from nntcli.ops.reduction import Sum
from nntcli.ops.step import Step
from nntcli.ops.tensor import Role, Tensor, View, slicing_axis
from nntcli.ops.update import ApplyGradient

SLICE_MULTIPLE = 64
"""Slices are about a multiple of this long, so that few of a product's panels are partial."""


class Slice(NamedTuple):
    view: View  # all of the slice's own tensor
    matrix: View  # what it was cut from
    axis: int
    indices: range


class SlicedStep(NamedTuple):
    step: Step
    slices: list[Slice]  # of the tensors that outlive the step


def slice_weights(step: Step, matrices: Iterable[View], slice_values: int) -> SlicedStep:
    """Cuts each matrix into slices of about that many values, unless some op needs it whole."""
    lasting: list[Slice] = []
    for matrix in matrices:
        slicer = Slicer(step, matrix, slice_values)
        if len(slicer.parts) > 1 and (ops := slicer.sliced_ops()):
            step = step.with_ops(ops)
            lasting += [each for each in slicer.slices.values() if each.matrix.tensor.outlives_step]
    return SlicedStep(step, lasting)


def cut_matrix(matrix: View, slice_values: int, cuts: Sequence[int] = ()) -> list[range]:
    """Returns nearly equal ranges of the matrix's `slicing_axis`.

    A boundary moves to the nearest of the sorted `cuts`, if that is within a quarter of a slice.
    """
    length = matrix.shape[slicing_axis(matrix)]
    longest = max(slice_values * length // matrix.size // SLICE_MULTIPLE, 1) * SLICE_MULTIPLE
    size = even_share(length, longest, SLICE_MULTIPLE)
    starts = [0]
    for start in range(size, length - SLICE_MULTIPLE + 1, size):
        close = cuts[bisect_left(cuts, start - size // 4) : bisect_left(cuts, start + size // 4)]
        starts.append(min(close, key=lambda cut: abs(cut - start), default=start))
    return [range(start, end) for start, end in pairwise([*starts, length])]


class Slicer:
    """Slices one matrix of a step, and the tensors that go with it value for value."""

    def __init__(self, step: Step, matrix: View, slice_values: int) -> None:
        self._step, self._matrix, self._axis = step, matrix, slicing_axis(matrix)
        self._tensors = _tensors_like(matrix.tensor, step)
        self.parts = cut_matrix(matrix, slice_values, self._cheap_cuts())
        self._starts = [part.start for part in self.parts]
        self.slices: dict[tuple[Tensor, int], Slice] = {}

    def sliced_ops(self) -> list[Op] | None:
        """All the step's ops; or None, if one of them needs a whole matrix."""
        ops: list[Op] = []
        # Neighbouring ops take turns on each slice, so that it is read from its file only once.
        group: list[list[list[Op]]] = []
        grouped: list[Op] = []
        for op in self._step.ops:
            is_sliced = any(view.tensor in self._tensors for view in op.views)
            if not is_sliced or any(self._depends_on(op, other) for other in grouped):
                ops += _slice_by_slice(group)
                group, grouped = [], []
            if not is_sliced:
                ops.append(op)
            elif by_slice := self._slice(op):
                group.append(by_slice)
                grouped.append(op)
            else:
                return None
        return ops + _slice_by_slice(group)

    def _cheap_cuts(self) -> list[int]:
        """Where the first product that sums along the slices can be cut without extra copies."""
        uses = {position for tensor in self._tensors for position in self._step.flow.uses(tensor)}
        for position in sorted(uses):
            op = self._step.ops[position]
            if isinstance(op, MatMul) and self._letter_of(op) not in (None, *op.letters[0]):
                return block_starts(op)
        return []

    def _depends_on(self, op: Op, earlier: Op) -> bool:
        """Whether their order matters for a tensor that is not sliced."""
        shared = _tensors_of(earlier.writes) & _tensors_of(op.views)
        shared |= _tensors_of(earlier.reads) & _tensors_of(op.writes)
        return bool(shared - self._tensors)

    def _slice(self, op: Op) -> list[list[Op]] | None:
        """The ops that take this one's place, for each slice."""
        if isinstance(op, Map) and op.is_flat and op.outputs[0].is_whole:
            op = op.with_views(lambda view: self._matrix._replace(tensor=view.tensor))
        if any(self._axis_of(v) is None for v in op.views if v.tensor in self._tensors):
            return None
        by_slice: list[list[Op]] = [[] for _ in self.parts]
        number = 0  # an op that uses no slice stays with the op before it
        for new_op in self._ops_on_parts(op):
            sliced = [view for view in new_op.views if view.tensor in self._tensors]
            if sliced:
                number = self._number_of(sliced[0])
            by_slice[number].append(new_op.with_views(self._own_view).placed(op.site))
        return by_slice if all(by_slice) else None

    def _ops_on_parts(self, op: Op) -> Iterator[Op]:
        """Yields ops that do this op's work one part at a time, or none if it cannot be cut."""
        if isinstance(op, MatMul):
            if letter := self._letter_of(op):
                yield from slice_product(op, letter, self.parts)
            return
        axes = {self._axis_of(view) for view in op.views if view.tensor in self._tensors}
        if len(axes) > 1 or (axis := axes.pop()) is None:
            return
        for part in self.parts:
            if new_op := self._op_on_part(op, axis, part):
                yield new_op

    def _op_on_part(self, op: Op, axis: int, part: range) -> Op | None:
        def slice_of(view: View) -> View:
            return view.slice(axis, part)

        if isinstance(op, Map):
            return op.with_views(slice_of)
        if isinstance(op, ApplyGradient):
            return op.with_views(lambda v: slice_of(v) if v.tensor in self._tensors else v)
        if isinstance(op, Sum) and op.out.shape[axis : axis + 1] == (op.x.shape[axis],):
            return op.with_views(slice_of)
        if isinstance(op, Gather | Scatter) and axis == 1 and op.table.tensor in self._tensors:
            entries = op.table.shape[axis]
            return replace(op, table=slice_of(op.table), first_entry=part.start, entries=entries)
        return None

    def _letter_of(self, op: MatMul) -> str | None:
        """The einsum letter of the sliced axis, if all the sliced operands agree on it."""
        out_letters, a_letters, b_letters = op.letters
        operands = [(op.a, a_letters), (op.b, b_letters)]
        operands += [(view, out_letters) for view in op.epilogue.views]
        letters = {
            word[axis]
            for view, word in operands
            if view.tensor in self._tensors and (axis := self._axis_of(view)) is not None
        }
        return letters.pop() if len(letters) == 1 else None

    def _axis_of(self, view: View) -> int | None:
        """The axis of a view of a whole matrix that runs along the slices."""
        wanted = self._matrix.shape[self._axis], self._matrix.strides[self._axis]
        axes = list(zip(view.shape, view.strides, strict=True))
        return axes.index(wanted) if view.is_whole and wanted in axes else None

    def _number_of(self, view: View) -> int:
        index = view.offset // self._matrix.strides[self._axis]
        return bisect_right(self._starts, index) - 1

    def _own_view(self, view: View) -> View:
        """A view of part of a whole tensor, as the same view of that slice's own tensor."""
        if view.tensor not in self._tensors:
            return view
        own = self._slice_of(view.tensor, self._number_of(view))
        strides = dict(zip(self._matrix.strides, own.view.strides, strict=True))
        index = view.offset // self._matrix.strides[self._axis] - own.indices.start
        return View(
            own.view.tensor,
            view.shape,
            tuple(strides.get(stride, own.view.size) for stride in view.strides),
            index * own.view.strides[self._axis],
        )

    def _slice_of(self, tensor: Tensor, number: int) -> Slice:
        if (tensor, number) not in self.slices:
            matrix, indices = self._matrix._replace(tensor=tensor), self.parts[number]
            name = f"{tensor.name}[{indices.start}:{indices.stop}]"
            view = matrix.slice(self._axis, indices).like(name, tensor.role)
            self.slices[tensor, number] = Slice(view, matrix, self._axis, indices)
        return self.slices[tensor, number]


def _tensors_like(weight: Tensor, step: Step) -> set[Tensor]:
    """The weight, and the tensors of its size that ops combine with it value for value."""
    flow, found = step.flow, [weight]
    for tensor in found:
        for position in flow.uses(tensor):
            views = _elementwise_views(step.ops[position])
            if tensor in _tensors_of(views):
                alike = {view.tensor: None for view in views if _may_be_sliced(view, weight)}
                found += [other for other in alike if other not in found]
    return set(found)


def _elementwise_views(op: Op) -> list[View]:
    if isinstance(op, MatMul):
        return [view for view in op.views if view not in (op.a, op.b, op.bias)]
    return op.views if isinstance(op, Map | ApplyGradient) else []


def _may_be_sliced(view: View, weight: Tensor) -> bool:
    is_data = view.tensor.role in (Role.PLACEHOLDER, Role.ACTIVATION, Role.CONTROL)
    return view.tensor.size == weight.size and not is_data


def _tensors_of(views: Iterable[View]) -> set[Tensor]:
    return {view.tensor for view in views}


def _slice_by_slice(group: list[list[list[Op]]]) -> list[Op]:
    return [
        new_op for same_slice in zip(*group, strict=True) for ops in same_slice for new_op in ops
    ]
