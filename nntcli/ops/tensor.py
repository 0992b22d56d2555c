"""A Tensor is a run of memory that has no address yet; a View gives part of it a shape."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from math import prod
from typing import NamedTuple

Layout = tuple[int, ...]
"""The axes of B:C:H:W in the order that memory holds them, slowest first."""

PLAIN: Layout = (0, 1, 2, 3)
CHANNELS_LAST: Layout = (0, 2, 3, 1)

ITEM_BYTES = {"float32": 4, "float64": 8, "int64": 8}


class Role(StrEnum):
    WEIGHT = auto()
    OPTIMIZER_STATE = auto()
    CONTROL = auto()  # a few values that Python and the kernels exchange between steps
    PLACEHOLDER = auto()  # inputs and labels, filled before a step starts
    ACTIVATION = auto()
    DERIVATIVE = auto()
    GRADIENT = auto()
    WORKSPACE = auto()


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    size: int
    role: Role
    dtype: str = "float32"

    @property
    def bytes(self) -> int:
        return self.size * ITEM_BYTES[self.dtype]

    @property
    def outlives_step(self) -> bool:
        return self.role in (Role.WEIGHT, Role.OPTIMIZER_STATE, Role.CONTROL)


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
    def memory_order(self) -> Layout:
        return tuple(sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis]))

    def has_layout(self, layout: Sequence[int]) -> bool:
        """Whether the elements lie in that order, without gaps."""
        wanted = dense_strides(self.shape, layout)
        return all(
            n == 1 or a == b for n, a, b in zip(self.shape, self.strides, wanted, strict=True)
        )

    @property
    def is_dense(self) -> bool:
        return self.has_layout(self.memory_order)

    @property
    def is_whole(self) -> bool:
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

    def like(self, name: str, role: Role) -> "View":
        """A new tensor with this view's shape and layout."""
        return new_tensor(name, self.shape, role, self.memory_order)


def new_tensor(
    name: str,
    shape: Sequence[int],
    role: Role,
    layout: Layout | None = None,
    dtype: str = "float32",
) -> View:
    strides = dense_strides(shape, layout or range(len(shape)))
    return View(Tensor(name, prod(shape), role, dtype), tuple(shape), strides)


def dense_strides(shape: Sequence[int], layout: Sequence[int]) -> tuple[int, ...]:
    strides, stride = [0] * len(shape), 1
    for axis in reversed(layout):
        strides[axis] = stride
        stride *= shape[axis]
    return tuple(strides)
