"""The last pass over an exported step: it takes its batch from the caller's arrays by itself.

Each array is a tensor outside the arena, whose pool gets another address in each call.
"""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from nntcli.data.checks import LARGEST_PROBABILITY, SUM_TOLERANCE
from nntcli.data.ports import Port
from nntcli.data.scaling import Affine
from nntcli.executable.format import Pool, PoolKind
from nntcli.executable.status import Status
from nntcli.ops.arguments import (
    PADDING,
    CheckSums,
    CheckValues,
    CopySamples,
    FindClasses,
    PackTexts,
)
from nntcli.ops.axes import Table
from nntcli.ops.controls import LOSS
from nntcli.ops.dividing import cut
from nntcli.ops.dtypes import FLOAT32
from nntcli.ops.formula import if_greater
from nntcli.ops.loss import UNSCORED
from nntcli.ops.map import assign
from nntcli.ops.op import Op, Phase
from nntcli.ops.step import NextPiece, Step
from nntcli.ops.tensor import Role, Tensor, View, new_tensor

LARGEST_LOSS = 1e18
"""Gradients grow with the loss, and Adam squares them. That overflows from about 1e20 on."""


class Argument(NamedTuple):
    """One of the caller's arrays of floats."""

    kind: Literal["input", "label", "output"]
    number: int
    port: Port
    affine: Affine | None = None  # applied on the way in, or for an output on the way out
    has_class_numbers: bool = False  # one for each row of a label
    is_padded: bool = False  # a text that may end early, or an output for each of its tokens
    becomes_class_numbers: bool = False  # a one-hot label, if the training set has class numbers

    @property
    def size(self) -> int:
        """The values in a sample."""
        return self.port.compact_size if self.has_class_numbers else self.port.shape.size

    @property
    def size_in_step(self) -> int:
        return self.port.compact_size if self.becomes_class_numbers else self.size

    @property
    def pool(self) -> Pool:
        return Pool(f"{self.kind} argument {self.number}", PoolKind.ARGUMENT)

    def view(self, samples: int) -> View:
        return new_tensor(self.pool.name, (samples, self.size), Role.CONTROL)


@dataclass(frozen=True, eq=False)
class TakeArguments:
    samples: int
    inputs: Sequence[Argument]
    labels: Sequence[Argument] = ()  # one for each of the step's, so a shared one is repeated
    outputs: Sequence[Argument] = ()
    backups: Sequence[tuple[View, View]] = ()  # statistics that a step changes, and their copies

    def __call__(self, step: Step) -> Step:
        arguments = [*self.inputs, *self.labels]
        arrays = {each.pool: each.view(self.samples) for each in arguments}
        ops: list[Op] = [assign(copy, view) for view, copy in self.backups]
        ops += [op for each in arguments for op in _checks(arrays[each.pool], each)]
        sources = [(each, arrays[each.pool]) for each in arguments]
        is_packed = len(step.inputs) > len(self.inputs)  # it also takes `Packed`'s arrays
        if self.inputs[0].is_padded and not is_packed:
            filling, sources = _without_padding(sources)
            ops += filling
        in_place = {} if is_packed else _read_in_place(step, sources)
        copies = _packing(step, sources) if is_packed else _copying(step, sources, in_place)
        ops += next(copies)
        statistics = [view for view, _ in self.backups]
        own_ops = _with_checks(step.ops, statistics) if self.labels else step.ops
        for op in own_ops:
            ops += next(copies) if isinstance(op, NextPiece) else [op]
        ops = self._with_outputs(ops, step, arrays[self.inputs[0].pool])
        return Step([op.with_tensors(in_place) for op in ops], [], [], [])

    def _with_outputs(self, ops: list[Op], step: Step, texts: View) -> list[Op]:
        """A result is computed in the caller's array if it can be, since logits can be huge."""
        moved: dict[Tensor, Tensor] = {}
        tensors = [view.tensor for view in step.outputs + step.placeholders]
        for argument, whole in zip(self.outputs, step.outputs, strict=True):
            array = argument.view(self.samples)
            shape = (self.samples, *argument.port.shape)
            view = whole.slice(0, range(shape[0])).slice(2, range(shape[2]))  # texts have spares
            is_own = tensors.count(view.tensor) == 1 and not view.tensor.outlives_step
            if is_own and _is_like(view, array):
                moved[view.tensor] = array.tensor
            else:
                ops.append(assign(array.reshape(*shape), view))
            if argument.affine is not None:
                ops.append(CopySamples(array, array, _table_of(argument.affine)))
            if argument.is_padded:
                rows = array.reshape(*shape)
                tokens = texts.reshape(self.samples, 1, -1, 1)
                ops.append(assign(rows, if_greater(0, tokens, 0, rows)))
        return [op.with_tensors(moved) for op in ops]


Source = tuple[Argument, View]


def _without_padding(sources: Sequence[Source]) -> tuple[list[Op], list[Source]]:
    """The ops that make each PADDING a token that is not scored, and the arrays that they fill."""
    texts = sources[0][1]
    ops: list[Op] = []
    filled = []
    for argument, array in sources:
        if argument.is_padded or argument.has_class_numbers:
            filling = 0 if argument.is_padded else UNSCORED
            given, array = array, array.like(f"{array.tensor.name}:filled", Role.ACTIVATION)
            ops.append(assign(array, if_greater(0, texts, filling, given)))
        filled.append((argument, array))
    return ops, filled


def _is_like(view: View, array: View) -> bool:
    """Whether the view's tensor has the same bytes in the same order as the array."""
    is_dense = view.is_whole and view.is_row_major
    return is_dense and view.size == array.size and view.tensor.dtype is FLOAT32


def _read_in_place(step: Step, sources: Sequence[Source]) -> dict[Tensor, Tensor]:
    """The placeholders for which a copy would change nothing, each with the array to read."""
    ops = (op for op in step.ops if not isinstance(op, NextPiece))
    written = {view.tensor for op in ops for view in op.writes}
    return {
        view.tensor: array.tensor
        for view, (argument, array) in zip(step.placeholders, sources, strict=True)
        if _is_like(view, array) and argument.affine is None and view.tensor not in written
    }


def _copying(
    step: Step, sources: Sequence[Source], in_place: Container[Tensor]
) -> Iterator[list[Op]]:
    """For each piece of the batch, the ops that fill the other placeholders."""
    batch = sources[0][1].shape[0]
    for piece in cut(batch, step.inputs[0].shape[0]):
        ops: list[Op] = []
        for placeholder, (argument, array) in zip(step.placeholders, sources, strict=True):
            is_whole = placeholder.shape[0] == batch
            if placeholder.tensor not in in_place and (piece.start == 0 or not is_whole):
                samples = array if is_whole else array.slice(0, piece)
                ops.append(_copy(placeholder, samples, argument))
        yield ops


def _packing(step: Step, sources: Sequence[Source]) -> Iterator[list[Op]]:
    """The same for `Packed` texts, which are never split."""
    (_, texts), *labels = sources
    tokens, starts, positions = step.inputs
    packing = PackTexts(tokens, starts, positions, texts)
    ops: list[Op] = []
    for placeholder, (argument, array) in zip(step.labels, labels, strict=True):
        if argument.port.is_per_token:
            ops.append(replace(packing, targets=placeholder, labels=array))
        else:
            ops.append(_copy(placeholder, array, argument))
    yield [packing, *ops]


def _copy(placeholder: View, samples: View, argument: Argument) -> Op:
    out = placeholder.slice(0, range(samples.shape[0]))
    if argument.becomes_class_numbers:
        return FindClasses(samples.reshape(-1, argument.port.shape.width), out.reshape(-1))
    return CopySamples(out.reshape(*samples.shape), samples, _table_of(argument.affine))


def _table_of(affine: Affine | None) -> Table:
    return Table(() if affine is None else affine.ravel().tolist())


def _checks(array: View, argument: Argument) -> Iterator[Op]:
    """Those that a data set's values get."""
    yield _check_values(array, argument)
    is_softmax = argument.port.is_probability and argument.port.function == "softmax"
    if is_softmax and not (argument.has_class_numbers or argument.becomes_class_numbers):
        yield CheckSums(array.reshape(-1, argument.port.shape.width), SUM_TOLERANCE)


def _check_values(array: View, argument: Argument) -> Op:
    port = argument.port
    if argument.has_class_numbers:
        return CheckValues(array, 0, _largest_below(port.shape.width), UNSCORED)
    if argument.kind == "label" and port.is_probability:
        return CheckValues(array, 0, LARGEST_PROBABILITY)
    if argument.kind == "input" and port.takes_integers and port.limits is not None:
        # This makes sure that int32 holds them. Each lookup checks against its own table.
        highest = _largest_below(np.nan_to_num(port.limits, nan=2**31).clip(max=2**31).max())
        return CheckValues(array, 0, highest, PADDING if argument.is_padded else 0)
    if port.limits is not None and np.isinf(port.limits).any():
        return CheckValues(array, exception=-np.inf)  # which a mask may hold
    return CheckValues(array)


def _largest_below(limit: float) -> float:
    return float(np.nextafter(np.float32(limit), np.float32(0)))


def _with_checks(ops: list[Op], statistics: Sequence[View]) -> list[Op]:
    """Finite inputs may still overflow, so the forward pass is checked before the first update.

    The gradients cannot be, since most are applied as soon as they are made.
    """
    first = next(position for position, op in enumerate(ops) if _may_update(op))
    check = partial(CheckValues, if_not_finite=Status.DIVERGED, if_out_of_range=Status.DIVERGED)
    checks = [check(LOSS, highest=LARGEST_LOSS), *map(check, statistics)]
    return [*ops[:first], *checks, *ops[first:]]


def _may_update(op: Op) -> bool:
    """An update may have been fused into the product that makes its gradient."""
    if op.site.phase is Phase.FORWARD:
        return False
    writes_weight = any(view.tensor.role is Role.WEIGHT for view in op.writes)
    return writes_weight or op.site.phase is Phase.APPLY_GRADIENT
