"""The dot-product instructions, as LLVM IR. The Target says which ones a CPU uses.

Each takes two vectors of 32-bit words, multiplies the values that the words hold one by one, and
adds each word's products to that lane of the sums. The int8 sums are exact on every CPU.

A kernel that uses one has "int8" or "bfloat16" in its variant's name; `Target.serves` needs that.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from llvmlite import ir

from nntcli.executable.target import WIDENING
from nntcli.kernels.lanes import SUFFIX, integers, repeat
from nntcli.kernels.language import FLOAT, I16, I32, INT_VECTOR, VECTOR, Builder, call_llvm
from nntcli.kernels.matmul.blocking import TILE_ROWS
from nntcli.kernels.matmul.tile import TILE_VECTORS
from nntcli.kernels.storage import BFloatType
from nntcli.kernels.target import HAS_AVX2, LANES, TARGET

IS_NEON = TARGET.architecture == "aarch64"

I8 = ir.IntType(8)
BYTES, SHORTS = ir.VectorType(I8, 4 * LANES), ir.VectorType(I16, 2 * LANES)
BFLOATS = ir.VectorType(BFloatType(), 2 * LANES)

Grid = list[list[Any]]
"""A vector for each row and each LANES columns."""

Dot = Callable[[Any, Any, Any], Any]
"""Takes the sums, one word of a and a vector of b, and returns the new sums."""

BFLOAT16_INTRINSICS = {
    "vdpbf16ps": "llvm.x86.avx512bf16.dpbf16ps.512",
    "bfdot": "llvm.aarch64.neon.bfdot.v4f32.v8bf16",
}


def bfloat16_dots(build: Builder) -> Iterator[Dot]:
    """Together, they multiply both bfloat16 values of each word. Ask for each before its loop."""
    if TARGET.bfloat16 != WIDENING:
        yield lambda sums, a, b: dot_bfloat16(build, sums, repeat_factor(build, a), b)
        return
    # A bfloat16 is the upper half of a float32. The constants are opaque because LLVM would load
    # half of a word and then shuffle it, although a whole word is repeated for free as it loads.
    if HAS_AVX2:  # a shift would wait for the units that multiply, and a shuffle does not
        # Each word takes two zero bytes and then its own first two. A byte's top bit asks for zero.
        order = INT_VECTOR([0x0100_8080 + 0x0404_0000 * (lane % 4) for lane in range(LANES)])
        yield partial(_dot_widened, build, partial(_shuffle_bytes, build, _opaque(build, order)))
    else:
        yield partial(_dot_widened, build, lambda words: build.shl(words, words.type(16)))
    masks = {kind: _opaque(build, kind(-0x10000)) for kind in (I32, INT_VECTOR)}
    yield partial(_dot_widened, build, lambda words: build.and_(words, masks[words.type]))


def repeat_factor(build: Builder, word: Any) -> Any:
    """A word in every lane, for instructions that multiply by it.

    NEON can multiply by one lane. LLVM would instead repeat the word as it loads it, which takes a
    turn on the units that multiply.
    """
    if not IS_NEON:
        return repeat(build, word)
    first_lane = build.insert_element(VECTOR(ir.Undefined), build.bitcast(word, FLOAT), I32(0))
    # The fence hides the load. LLVM finds bfdot's form for one lane only if it has this type.
    pairs = build.bitcast(first_lane, BFLOATS)
    fenced = call_llvm(build, "llvm.arithmetic.fence.v8bf16", BFLOATS, pairs)
    repeated = _pick(build, build.bitcast(fenced, VECTOR), [0] * LANES)
    return build.bitcast(repeated, ir.VectorType(word.type, LANES))


def dot_bfloat16(build: Builder, sums: Any, a: Any, b: Any) -> Any:
    """Only for a target that does not widen."""
    if IS_NEON:  # only its second factor can be one lane
        a, b = b, a
    factors = (build.bitcast(words, BFLOATS) for words in (a, b))
    return call_llvm(build, BFLOAT16_INTRINSICS[TARGET.bfloat16], VECTOR, sums, *factors)


def _dot_widened(build: Builder, widen: Callable[[Any], Any], sums: Any, a: Any, b: Any) -> Any:
    # NEON can multiply by one lane, so there a stays a scalar.
    left = repeat(build, _opaque(build, widen(a))) if IS_NEON else widen(repeat(build, a))
    factors = (build.bitcast(words, VECTOR) for words in (left, widen(b)))
    return call_llvm(build, f"llvm.fmuladd.{SUFFIX}", VECTOR, *factors, sums)


def _shuffle_bytes(build: Builder, order: Any, words: Any) -> Any:
    return _call_x86(build, PSHUFB, I8, build.bitcast(words, BYTES), build.bitcast(order, BYTES))


def _opaque(build: Builder, words: Any) -> Any:
    """The same words, of which LLVM's optimizer then knows nothing."""
    kind, suffix = (FLOAT, "f32") if words.type == I32 else (VECTOR, SUFFIX)
    fenced = call_llvm(build, f"llvm.arithmetic.fence.{suffix}", kind, build.bitcast(words, kind))
    return build.bitcast(fenced, words.type)


class Int8Dot:
    """Multiplies signed bytes. Those of a are never -128."""

    depth = 4
    """How many products `dot` adds to each lane."""
    lines = 1
    """How many lines of b, and words of a, it takes at a time."""
    rows, vectors = TILE_ROWS, TILE_VECTORS
    """The part of a tile whose sums fit in the registers, beside its other values."""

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
        # If LLVM knew that a's halves are equal, it would move b's upper half down to meet one.
        a = build.bitcast(_opaque(build, build.bitcast(a, INT_VECTOR)), BYTES)
        halves = ([_pick(build, each, range(at, at + 8)) for each in (a, b)] for at in (0, 8))
        products = [call_llvm(build, f"{neon}.smull.v8i16", SHORTS, *half) for half in halves]
        pairs = call_llvm(build, f"{neon}.addp.v8i16", SHORTS, *products)
        return build.add(sums, call_llvm(build, f"{neon}.saddlp.v4i32.v8i16", INT_VECTOR, pairs))


class Sdot(Int8Dot):
    """With two words of a in a register, the instruction itself repeats the one that it needs."""

    lines = 2
    rows = TILE_ROWS // 2

    def dot(self, build: Builder, sums: Any, a: Any, b: Any) -> Any:
        return call_llvm(build, "llvm.aarch64.neon.sdot.v4i32.v16i8", INT_VECTOR, sums, b, a)


class Smmla(Int8Dot):
    """Multiplies two rows by two columns, of two words each. A vector holds the 2 x 2 sums."""

    depth = 8
    lines = 2
    vectors = TILE_VECTORS // 2

    def dot(self, build: Builder, sums: Any, a: Any, b: Any) -> Any:
        return call_llvm(build, "llvm.aarch64.neon.smmla.v4i32.v16i8", INT_VECTOR, sums, a, b)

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
            return self.dot(build, dot, *(build.bitcast(words, BYTES) for words in factors))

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
PSHUFB = {256: "avx2.pshuf.b", 512: "avx512.pshuf.b.512"}
PSIGNB = {128: "ssse3.psign.b.128", 256: "avx2.psign.b"}
PMADDUBSW = {128: "ssse3.pmadd.ub.sw.128", 256: "avx2.pmadd.ub.sw", 512: "avx512.pmaddubs.w.512"}
PMADDWD = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}


def _call_x86(build: Builder, names: dict[int, str], item: Any, a: Any, b: Any) -> Any:
    """The result is a vector of `item`, as wide as the operands."""
    count = a.type.count
    bits = count * a.type.element.width
    if bits == 128 or HAS_AVX2:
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
