"""The usual strategy: b is packed into panels, and a register tile of sums is swept along each.

The tile can be exchanged. For another multiply instruction, write the two functions of a
`RegisterTile`, and enter it in `TILES` for the types of b that it serves.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from numba import extending
from numba.core.errors import TypingError

from nntcli.kernels.language import OPTIONS, POINTERS, helper
from nntcli.kernels.matmul.block import Block
from nntcli.kernels.matmul.matrices import multiply, shifted
from nntcli.kernels.matmul.packing import pack_float32
from nntcli.kernels.matmul.tile import PANEL, Gathered, Matrix
from nntcli.ops.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType


class RegisterTile(NamedTuple):
    """Two helpers, as `block.py` describes them. Only they know what `Block.packed` holds.

    A tile's height divides TILE_ROWS, its width divides WIDEST_PANEL, and its sums are float32.
    """

    pack: Callable[[Block], None]
    multiply: Callable[[Block, Matrix, Matrix, Gathered, int], None]


@helper
def multiply_float32(b: Block, sums: Matrix, before: Matrix, a: Gathered, rows: int) -> None:
    for j in range(0, b.width, PANEL):
        width = min(PANEL, b.width - j)
        panel = Matrix(b.packed + j * b.depth, width)
        multiply(shifted(sums, 0, j), shifted(before, 0, j), a, panel, rows, width, b.depth)


FLOAT32_TILE = RegisterTile(pack_float32, multiply_float32)
"""It widens the other types as it packs them."""

TILES = {FLOAT32: FLOAT32_TILE, FLOAT16: FLOAT32_TILE, BFLOAT16: FLOAT32_TILE}


def _chosen_by_type(helpers: Mapping[DType, Callable[..., None]]) -> Callable[..., None]:
    """One helper that becomes, as a kernel is compiled, the one for the type of its `Block`."""
    by_pointer = {POINTERS[dtype]: function for dtype, function in helpers.items()}

    def call(*args: Any) -> None:
        raise TypeError(f"only a kernel can call {helpers}")

    @extending.overload(call, jit_options=OPTIONS, strict=False)
    def choose(*args: Any) -> Callable[..., None]:
        pointer = args[0][Block._fields.index("values")]
        if pointer not in by_pointer:
            raise TypingError(f"no register tile reads a {pointer}")
        return by_pointer[pointer]

    return call


pack_panels = _chosen_by_type({dtype: tile.pack for dtype, tile in TILES.items()})
multiply_panels = _chosen_by_type({dtype: tile.multiply for dtype, tile in TILES.items()})
