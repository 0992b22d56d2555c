"""The op that evaluates formulas over strided views. It also fills, copies and converts."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from functools import cached_property
from zlib import crc32

from nntcli.ops.axes import Walk
from nntcli.ops.bytecode import Code, Routine, decode, encode
from nntcli.ops.controls import CLOCK
from nntcli.ops.dividing import round_up
from nntcli.ops.dtypes import NOISE, POSITION
from nntcli.ops.formula import Formula, Term, value
from nntcli.ops.op import Inputs, Op, Outputs
from nntcli.ops.tensor import Layout, Role, Tensor, View, new_tensor


class Source(IntEnum):
    """What a view's values are. The names are those of its tensor's `dtype`."""

    FLOAT32 = 0
    FLOAT16 = 1
    POSITION = 2
    NOISE = 3


class Field(IntEnum):
    """Of a view's entry in a `Map.operands` table."""

    SOURCE = 0
    ADDRESS = 1
    ORIGIN = 2  # of a virtual view
    STREAM = 3
    PLANES = 4
    ROW_STRIDE = 5
    COLUMN_STRIDE = 6


class Map(Op, kernel="map_tiles"):
    """All its views have one shape. Made by `assign`."""

    outputs: Outputs
    inputs: Inputs
    code: Code

    may_overwrite = ("inputs",)

    @cached_property
    def formulas(self) -> list[Formula]:
        return decode(self.code, self.inputs)

    @property
    def is_copy(self) -> bool:
        return (
            len(self.outputs) == len(self.code.lines) == len(self.reads) == 1
            and not self.is_virtual
        )

    @property
    def is_virtual(self) -> bool:
        return any(view.tensor.role is Role.VIRTUAL for view in self.inputs)

    @property
    def is_flat(self) -> bool:
        """Whether any other walk through the same elements would do as well."""
        first = self.outputs[0]
        return first.is_dense and all(view.walks_like(first) for view in self.inputs + self.outputs)

    @property
    def label(self) -> str:
        return "copy" if self.is_copy else f"map({self.summary})"

    @property
    def summary(self) -> str:
        used = [line.operation for line in self.code.lines if line.operands]
        return " ".join(operation.name.lower() for operation in dict.fromkeys(used))

    @property
    def workspace_bytes(self) -> int:
        return int(self._schedule().workspace_bytes)


def operand(view: View, planes: Walk, row_stride: int, column_stride: int) -> tuple[object, ...]:
    """In the order of `Field`."""
    source = Source[view.tensor.dtype.name.upper()]
    address = {Source.POSITION: 0, Source.NOISE: CLOCK}.get(source, view)
    return source, address, view.offset, stream_of(view), planes, row_stride, column_stride


def stream_of(noise: View) -> int:
    """Streams go by name, so adding a layer does not change what the others draw."""
    return crc32(noise.tensor.name.encode())


def slot_bytes(routine: Routine, slot_floats: int) -> int:
    """The slots, and before them a pointer for each."""
    return 8 * round_up(routine.slots, 8) + 4 * routine.slots * slot_floats


def assign(out: View, term: Term) -> Map:
    """Views in the term are broadcast to the shape of `out`."""
    return assign_all({out: term})


def assign_all(terms: Mapping[View, Term]) -> Map:
    """In one pass, in which all terms see the old values."""
    code, inputs = encode([value(term) for term in terms.values()])
    shape = next(iter(terms)).shape
    return Map(tuple(terms), tuple(view.broadcast(shape) for view in inputs), code)


def positions(shape: Sequence[int], axis: int) -> Formula:
    """Each element's index along an axis."""
    tensor = Tensor("position", shape[axis], Role.VIRTUAL, POSITION)
    strides = tuple(int(other == axis) for other in range(len(shape)))
    return value(View(tensor, tuple(shape), strides))


def noise(name: str, shape: Sequence[int], layout: Layout | None = None) -> View:
    """Uniform in [0, 1): a hash of the clock, the name and each element's place.

    So there is no generator to save or to share among threads, and no mask needs to be stored.
    """
    return new_tensor(name, shape, Role.VIRTUAL, layout, NOISE)
