"""The op that evaluates formulas over strided views. It also fills, copies and converts."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from functools import cached_property
from zlib import crc32

from nntcli.ops.axes import Walk
from nntcli.ops.bytecode import Code, Routine, decode, encode
from nntcli.ops.controls import CLOCK
from nntcli.ops.dividing import round_up
from nntcli.ops.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, NOISE, POSITION, DType
from nntcli.ops.formula import Formula, Operation, Term, value
from nntcli.ops.op import Inputs, Op, Outputs
from nntcli.ops.tensor import Layout, Role, Tensor, View, new_tensor

TYPE_CODES = {
    dtype: code for code, dtype in enumerate((FLOAT32, FLOAT16, BFLOAT16, INT32, POSITION, NOISE))
}
"""The types that the interpreter can load and store, and their numbers in a table of operands."""


class Field(IntEnum):
    """The words of one entry in a table of operands."""

    TYPE = 0
    ADDRESS = 1  # for noise, that of the clock
    ORIGIN = 2  # a virtual view's offset
    STREAM = 3  # for noise
    PLANES = 4
    ROW_STRIDE = 5
    COLUMN_STRIDE = 6


class Map(Op, kernel="map_tiles"):
    """outputs = formulas of the inputs. All its views have one shape. `assign` makes it.

    Values are computed as float32, whatever their views' types. A value that is stored as an
    integer loses its fraction. A Map that only copies integers is exact, also from 2^24 on.
    """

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
    def copies_integers(self) -> bool:
        if any(view.tensor.dtype is not INT32 for view in self.outputs + self.inputs):
            return False
        return all(line.operation is Operation.LOAD for line in self.code.lines)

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


def operand(
    view: View, planes: Walk, row_stride: int, column_stride: int, dtype: DType | None = None
) -> tuple[object, ...]:
    """An entry for a table of operands. With `dtype`, the view's bits are taken as that type."""
    dtype = dtype or view.tensor.dtype
    if dtype not in TYPE_CODES:
        raise TypeError(f"a formula cannot load or store '{view.tensor.name}', which is {dtype}")
    address = {POSITION: None, NOISE: CLOCK}.get(dtype, view)
    stream = stream_of(view) if dtype is NOISE else 0
    return TYPE_CODES[dtype], address, view.offset, stream, planes, row_stride, column_stride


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
