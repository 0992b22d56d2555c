"""The types of a tensor's values. docs/architecture.md lists what else a new type needs."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nntcli.ops.dividing import ceil_div


class Kind(Enum):
    FLOAT = auto()
    INTEGER = auto()
    QUANTIZED = auto()  # small integers and their scales; only a packed weight has such a type
    VIRTUAL = auto()  # never stored: a kernel computes each value from its position


@dataclass(frozen=True, eq=False)
class DType:
    """Values are stored in blocks. A plain type has one value in a block."""

    name: str
    kind: Kind
    block_bytes: int
    numpy: str | None = None  # for the stored bytes; `decode` gives the numbers that they mean
    block_values: int = 1
    exact_integers: int = 0  # it holds every whole number from 0 to below this exactly
    needs_loss_scale: bool = False  # its range is too narrow for small derivatives

    @property
    def is_quantized(self) -> bool:
        return self.kind is Kind.QUANTIZED

    def bytes_of(self, values: int) -> int:
        return ceil_div(values, self.block_values) * self.block_bytes

    def encode(self, numbers: NDArray[Any]) -> NDArray[Any]:
        """Converts numbers to the array that stores them in this type."""
        if self is BFLOAT16:
            return _round_to_upper_half(numbers.astype(np.float32))
        self._require_numpy_support()
        return numbers.astype(self.numpy, copy=False)

    def decode(self, stored: NDArray[Any]) -> NDArray[Any]:
        """Converts a stored array to numbers that NumPy can compute with."""
        if self is BFLOAT16:  # the upper half of a float32
            return (stored.astype(np.uint32) << 16).view(np.float32)
        self._require_numpy_support()
        return stored

    def _require_numpy_support(self) -> None:
        # NumPy would take the bits of a type that it lacks for integers, without any error.
        if self.name not in np.sctypeDict:
            raise TypeError(f"NumPy has no {self}, so `encode` and `decode` must convert it")

    def __str__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        """Types are compared by identity, so a copy must be the same object."""
        return self.name.upper()


def _round_to_upper_half(numbers: NDArray[np.float32]) -> NDArray[np.uint16]:
    """To nearest, and at a tie to even. NaN stays NaN. It overwrites `numbers`, to save memory."""
    numbers[np.isnan(numbers)] = np.nan
    bits = numbers.view(np.uint32)
    bits += (bits >> 16).astype(np.uint8) & 1
    bits += 0x7FFF
    bits >>= 16
    return bits.astype(np.uint16)


FLOAT32 = DType("float32", Kind.FLOAT, 4, "<f4", exact_integers=2**24)
FLOAT16 = DType("float16", Kind.FLOAT, 2, "<f2", exact_integers=2**11, needs_loss_scale=True)
BFLOAT16 = DType("bfloat16", Kind.FLOAT, 2, "<u2", exact_integers=2**8)  # NumPy sees its bits
INT32 = DType("int32", Kind.INTEGER, 4, "<i4", exact_integers=2**31)
INT64 = DType("int64", Kind.INTEGER, 8, "<i8", exact_integers=2**63)
QINT8 = DType("qint8", Kind.QUANTIZED, 1)  # each output has a float32 scale, which is kept apart
Q4_0 = DType("q4_0", Kind.QUANTIZED, 18, block_values=32)  # four bits each, and a float16 scale
POSITION = DType("position", Kind.VIRTUAL, 0)  # the index along an axis
NOISE = DType("noise", Kind.VIRTUAL, 0)  # uniform in [0, 1)

BY_NAME = {dtype.name: dtype for dtype in (FLOAT32, FLOAT16, BFLOAT16, INT32, INT64)}
"""The types that a plain tensor can be stored in."""
