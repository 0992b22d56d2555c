"""A Tensor is a run of memory that has no address yet; a View gives part of it a shape."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from functools import lru_cache
from math import prod
from typing import NamedTuple

from nntcli.ops.dtypes import FLOAT32, DType

Layout = tuple[int, ...]
"""The axes of B:C:H:W in the order that memory holds them, slowest first."""

PLAIN: Layout = (0, 1, 2, 3)
CHANNELS_LAST: Layout = (0, 2, 3, 1)
FILTER_LAYOUT: Layout = (2, 3, 1, 0)  # of a convolution's F:C:H:W

SMALLEST_SLICE = 2**19
"""A matrix with no more values than this is never cut into slices."""


class Role(StrEnum):
    WEIGHT = auto()
    OPTIMIZER_STATE = auto()
    CACHE = auto()  # what incremental inference remembers of earlier positions
    CONTROL = auto()  # a few values that Python and the kernels exchange between steps
    PLACEHOLDER = auto()  # inputs and labels, filled before a step starts
    ACTIVATION = auto()
    DERIVATIVE = auto()
    GRADIENT = auto()
    WORKSPACE = auto()
    SWAPPED = auto()  # a place in a file
    VIRTUAL = auto()  # has no memory: each value is worked out from its position


LASTING = frozenset({Role.WEIGHT, Role.OPTIMIZER_STATE, Role.CACHE, Role.CONTROL})
"""The roles of tensors that keep their values from one step to the next."""


@dataclass(frozen=True, eq=False, slots=True)
class Tensor:
    name: str
    size: int
    role: Role
    dtype: DType = FLOAT32
    original: "Tensor | None" = None  # if it holds a swapped tensor's values for a while
    bytes: int = field(init=False)
    outlives_step: bool = field(init=False)  # its place is outside the arena

    def __post_init__(self) -> None:
        # Every pass of the compiler asks for these, so they are not properties.
        is_lasting = self.role in LASTING and not self.original
        object.__setattr__(self, "bytes", self.dtype.bytes_of(self.size))
        object.__setattr__(self, "outlives_step", is_lasting or self.role is Role.SWAPPED)

    @property
    def flat(self) -> "View":
        return View(self, (self.size,), (1,))


class View(NamedTuple):
    """Element `index` is at `offset + sum(index * strides)` of the tensor."""

    tensor: Tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def reach(self) -> tuple[int, int]:
        """The offsets of its lowest and its highest element."""
        lowest, highest = _reach(self.shape, self.strides)
        return self.offset + lowest, self.offset + highest

    @property
    def memory_order(self) -> Layout:
        return _memory_order(self.strides)

    def has_layout(self, layout: Layout) -> bool:
        """Whether the elements lie in that order, without gaps."""
        return _walk_alike(self.shape, self.strides, dense_strides(self.shape, layout))

    @property
    def is_dense(self) -> bool:
        """Whether its values are consecutive in memory, in any order of the axes."""
        return self.has_layout(self.memory_order)

    @property
    def is_row_major(self) -> bool:
        return self.has_layout(tuple(range(len(self.shape))))

    @property
    def is_whole(self) -> bool:
        """Whether it takes every value of its tensor exactly once."""
        return self.size == self.tensor.size and self.is_dense

    def reshape(self, *shape: int) -> "View":
        """The same memory, read in the order it is stored. One size may be -1."""
        sizes = tuple(self.size // -prod(shape) if n == -1 else n for n in shape)
        assert self.is_dense and prod(sizes) == self.size
        return View(self.tensor, sizes, dense_strides(sizes, range(len(sizes))), self.offset)

    def slice(self, axis: int, part: range) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = len(part), strides[axis] * part.step
        offset = self.offset + part.start * self.strides[axis]
        return View(self.tensor, tuple(shape), tuple(strides), offset)

    def parts(self, axis: int, count: int) -> list["View"]:
        size = self.shape[axis] // count
        return [self.slice(axis, range(n * size, (n + 1) * size)) for n in range(count)]

    def transpose(self, *axes: int) -> "View":
        """Axes that are left out must have the size 1."""
        assert prod(self.shape[axis] for axis in axes) == self.size
        shape, strides = (tuple(each[axis] for axis in axes) for each in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def split(self, axis: int, outer: int) -> "View":
        """Splits one axis into two, of which the first has the size `outer`."""
        shape, strides, inner = list(self.shape), list(self.strides), self.shape[axis] // outer
        shape[axis : axis + 1] = outer, inner
        strides.insert(axis, inner * strides[axis])
        return self._replace(shape=tuple(shape), strides=tuple(strides))

    def broadcast(self, shape: Sequence[int]) -> "View":
        """Repeated along its axes of size 1, and along new axes in front."""
        if self.shape == shape:
            return self
        own = zip(self.shape, self.strides, strict=True)
        pairs = [(1, 0)] * (len(shape) - len(self.shape)) + list(own)
        assert all(size in (1, wanted) for (size, _), wanted in zip(pairs, shape, strict=True))
        strides = tuple(stride if size > 1 else 0 for size, stride in pairs)
        return self._replace(shape=tuple(shape), strides=strides)

    @property
    def unrepeated(self) -> "View":
        """Undoes `broadcast`."""
        if all(self.strides):
            return self
        sizes = zip(self.shape, self.strides, strict=True)
        return self._replace(shape=tuple(size if stride else 1 for size, stride in sizes))

    def walks_like(self, other: "View") -> bool:
        """Whether both have one shape, and the same strides along each axis longer than 1."""
        return self.shape == other.shape and _walk_alike(self.shape, self.strides, other.strides)

    def like(self, name: str, role: Role, dtype: DType | None = None) -> "View":
        """A new tensor with this view's shape and layout, and by default its type."""
        return new_tensor(name, self.shape, role, self.memory_order, dtype or self.tensor.dtype)


def slicing_axis(matrix: View) -> int:
    """Along which a large matrix is cut: the slower one, unless that is by far the shorter."""
    slower, faster = matrix.memory_order
    return slower if 4 * matrix.shape[slower] >= matrix.shape[faster] else faster


def new_tensor(
    name: str,
    shape: Sequence[int],
    role: Role,
    layout: Layout | None = None,
    dtype: DType = FLOAT32,
) -> View:
    strides = dense_strides(tuple(shape), layout or range(len(shape)))
    return View(Tensor(name, prod(shape), role, dtype), tuple(shape), strides)


# A model has thousands of views but few distinct shapes and strides, so these are cached.


@lru_cache(maxsize=1024)
def dense_strides(shape: tuple[int, ...], layout: Layout | range) -> tuple[int, ...]:
    strides, stride = [0] * len(shape), 1
    for axis in reversed(layout):
        strides[axis] = stride
        stride *= shape[axis]
    return tuple(strides)


@lru_cache(maxsize=1024)
def _memory_order(strides: tuple[int, ...]) -> Layout:
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))


@lru_cache(maxsize=1024)
def _walk_alike(shape: tuple[int, ...], strides: tuple[int, ...], others: tuple[int, ...]) -> bool:
    return all(n == 1 or a == b for n, a, b in zip(shape, strides, others, strict=True))


@lru_cache(maxsize=1024)
def _reach(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, int]:
    spans = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(span for span in spans if span < 0), sum(span for span in spans if span > 0)
