"""The dot-product instructions, as LLVM IR. The Target says which ones a CPU uses.

Each takes two vectors of 32-bit words, multiplies the values that the words hold one by one, and
adds each word's products to that lane of the sums. The int8 sums are exact on every CPU.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from llvmlite import ir

from nntcli.executable.target import WIDENING
from nntcli.kernels.lanes import SUFFIX, integers
from nntcli.kernels.language import I16, I32, INT_VECTOR, VECTOR, Builder, call_llvm
from nntcli.kernels.matmul.blocking import TILE_ROWS
from nntcli.kernels.storage import BFloatType
from nntcli.kernels.target import LANES, PERMUTES, TARGET

I8 = ir.IntType(8)
BYTES, SHORTS = ir.VectorType(I8, 4 * LANES), ir.VectorType(I16, 2 * LANES)
BFLOATS = ir.VectorType(BFloatType(), 2 * LANES)

Grid = list[list[Any]]
"""A vector for each row and each LANES columns."""

Dot = Callable[[Builder, Any, Any, Any], Any]
"""Takes the sums and the two factors, and returns the new sums."""


def _dot_bfloat16(intrinsic: str, build: Builder, sums: Any, a: Any, b: Any) -> Any:
    factors = (build.bitcast(words, BFLOATS) for words in (a, b))
    return call_llvm(build, intrinsic, VECTOR, sums, *factors)


def _add_lower_halves(build: Builder, sums: Any, a: Any, b: Any) -> Any:
    factors = (build.bitcast(build.shl(words, integers(16)), VECTOR) for words in (a, b))
    return call_llvm(build, f"llvm.fmuladd.{SUFFIX}", VECTOR, *factors, sums)


def _add_upper_halves(build: Builder, sums: Any, a: Any, b: Any) -> Any:
    factors = (build.bitcast(build.and_(words, integers(-0x10000)), VECTOR) for words in (a, b))
    return call_llvm(build, f"llvm.fmuladd.{SUFFIX}", VECTOR, *factors, sums)


_BFLOAT16_DOTS: dict[str, list[Dot]] = {
    "vdpbf16ps": [partial(_dot_bfloat16, "llvm.x86.avx512bf16.dpbf16ps.512")],
    "bfdot": [partial(_dot_bfloat16, "llvm.aarch64.neon.bfdot.v4f32.v8bf16")],
    WIDENING: [_add_lower_halves, _add_upper_halves],
}
BFLOAT16_DOTS = _BFLOAT16_DOTS[TARGET.bfloat16]
"""Together, they multiply both bfloat16 values of each word."""


class Int8Dot:
    """Multiplies signed bytes. Those of a are never -128."""

    lines = 1
    """How many lines of b, and words of a, it takes at a time."""
    rows = TILE_ROWS
    """How many rows' sums fit in the registers beside its other values."""

    def start(self, offsets: Any) -> Any:
        """What the sums start from. `offsets` is -128 times the sum of all of a."""
        return integers(0)

    def dot(self, build: Builder, sums: Any, a: Any, b: Any) -> Any:
        """`a` and `b` are BYTES."""
        raise NotImplementedError

    def add_lines(self, build: Builder, sums: Grid, a: list[Any], b: Grid) -> Grid:
        """sums[rows, vectors] + a[rows] @ b[lines, vectors]. `a` has vectors of `lines` words."""
        for line, vectors in enumerate(b):
            right = [build.bitcast(vector, BYTES) for vector in vectors]
            left = [build.bitcast(_pick(build, words, [line] * LANES), BYTES) for words in a]
            sums = [
                [self.dot(build, dot, word, vector) for dot, vector in zip(row, right, strict=True)]
                for row, word in zip(sums, left, strict=True)
            ]
        return sums

    def arrange(self, build: Builder, grid: Grid) -> Grid:
        """Converts a grid to the order in which `add_lines` keeps its sums, or back."""
        return grid


class Vpdpbusd(Int8Dot):
    """VNNI takes one factor as unsigned. So b gets 128 added, and the start makes up for that."""

    def start(self, offsets: Any) -> Any:
        return offsets

    def dot(self, build: Builder, sums: Any, a: Any, b: Any) -> Any:
        unsigned = build.xor(b, BYTES([-128] * BYTES.count))
        intrinsic = f"llvm.x86.avx512.vpdpbusd.{32 * LANES}"
        return call_llvm(build, intrinsic, INT_VECTOR, sums, unsigned, a)


class Pmaddubsw(Int8Dot):
    """It too takes one factor as unsigned, but it adds two products in 16 bits and saturates.

    So a takes the sign of b. Then the sum is at most 2 * 128 * 127, which fits.
    """

    rows = TILE_ROWS // 2

    def dot(self, build: Builder, sums: Any, a: Any, b: Any) -> Any:
        size = call_llvm(build, f"llvm.abs.v{BYTES.count}i8", BYTES, b, ir.IntType(1)(0))
        if LANES == 16:  # AVX-512 has no psignb
            signed = build.select(build.icmp_signed("<", b, BYTES(None)), build.neg(a), a)
        else:
            signed = _call_x86(build, PSIGNB, I8, a, b)
        pairs = _call_x86(build, PMADDUBSW, I16, size, signed)
        return build.add(sums, _call_x86(build, PMADDWD, I32, pairs, SHORTS([1] * SHORTS.count)))


class Smull(Int8Dot):
    """Plain NEON multiplies to 16 bits, and then adds neighbours twice."""

    rows = TILE_ROWS // 2

    def dot(self, build: Builder, sums: Any, a: Any, b: Any) -> Any:
        neon = "llvm.aarch64.neon"
        halves = ([_pick(build, each, range(at, at + 8)) for each in (a, b)] for at in (0, 8))
        products = [call_llvm(build, f"{neon}.smull.v8i16", SHORTS, *half) for half in halves]
        pairs = call_llvm(build, f"{neon}.addp.v8i16", SHORTS, *products)
        return build.add(sums, call_llvm(build, f"{neon}.saddlp.v4i32.v8i16", INT_VECTOR, pairs))


class Sdot(Int8Dot):
    """With two words of a in a register, the instruction itself repeats the one that it needs."""

    lines = 2
    rows = TILE_ROWS // 2

    def dot(self, build: Builder, sums: Any, a: Any, b: Any) -> Any:
        return call_llvm(build, "llvm.aarch64.neon.sdot.v4i32.v16i8", INT_VECTOR, sums, a, b)


class Smmla(Int8Dot):
    """Multiplies two rows by two columns, of two words each. A vector holds the 2 x 2 sums."""

    lines = 2

    def add_lines(self, build: Builder, sums: Grid, a: list[Any], b: Grid) -> Grid:
        if len(b) == 1:
            # The other line is zero, so it does not matter which word of a meets it.
            b = [b[0], [integers(0)] * len(b[0])]
            a = [_pick(build, words, [0, 0]) for words in a]
        row_pairs = [_pick(build, a[row], range(4), a[row + 1]) for row in range(0, len(a), 2)]
        column_pairs = [
            [_pick(build, first, order, second) for first, second in zip(*b, strict=True)]
            for order in ([0, 4, 1, 5], [2, 6, 3, 7])
        ]

        def multiply(dot: Any, *factors: Any) -> Any:
            left, right = (build.bitcast(words, BYTES) for words in factors)
            intrinsic = "llvm.aarch64.neon.smmla.v4i32.v16i8"
            return call_llvm(build, intrinsic, INT_VECTOR, dot, left, right)

        return [
            [
                multiply(dot, row_pairs[row // 2], columns)
                for dot, columns in zip(dots, column_pairs[row % 2], strict=True)
            ]
            for row, dots in enumerate(sums)
        ]

    def arrange(self, build: Builder, grid: Grid) -> Grid:
        """Of two rows, the first gets both their left halves, and the second both right halves."""
        return [
            [_pick(build, upper, order, lower) for upper, lower in zip(*pair, strict=True)]
            for pair in zip(grid[::2], grid[1::2], strict=True)
            for order in ([0, 1, 4, 5], [2, 3, 6, 7])
        ]


INT8_DOT: Int8Dot = {
    "vpdpbusd": Vpdpbusd(),
    "pmaddubsw": Pmaddubsw(),
    "smull": Smull(),
    "sdot": Sdot(),
    "smmla": Smmla(),
}[TARGET.int8]

# LLVM's names for x86 instructions, by the bits in a vector.
PSIGNB = {128: "ssse3.psign.b.128", 256: "avx2.psign.b"}
PMADDUBSW = {128: "ssse3.pmadd.ub.sw.128", 256: "avx2.pmadd.ub.sw", 512: "avx512.pmaddubs.w.512"}
PMADDWD = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}


def _call_x86(build: Builder, names: dict[int, str], item: Any, a: Any, b: Any) -> Any:
    """The result is a vector of `item`, as wide as the operands."""
    count = a.type.count
    bits = count * a.type.element.width
    if bits == 128 or PERMUTES:  # which came with AVX2
        result = ir.VectorType(item, bits // item.width)
        return call_llvm(build, f"llvm.x86.{names[bits]}", result, a, b)
    # AVX alone has integer instructions only for half of a vector.
    low, high = (
        _call_x86(build, names, item, _pick(build, a, half), _pick(build, b, half))
        for half in (range(count // 2), range(count // 2, count))
    )
    return _pick(build, low, range(bits // item.width), high)


def _pick(build: Builder, vector: Any, lanes: Iterable[int], following: Any = None) -> Any:
    """A vector of those lanes. The numbers go on from `vector` into `following`."""
    numbers = list(lanes)
    order = ir.VectorType(I32, len(numbers))(numbers)
    return build.shuffle_vector(vector, following or vector, order)
