"""The dot-product instructions, as LLVM IR.

Each takes two vectors of 32-bit words, multiplies the values that the words hold one by one, and
adds each word's products to that lane of the sums.
"""

from typing import Any

from nntcli.kernels.lanes import SUFFIX, integers
from nntcli.kernels.language import INT_VECTOR, VECTOR, Builder, call_llvm
from nntcli.kernels.target import LANES, TARGET

USES_BFLOAT16 = LANES == 16 and "+avx512bf16" in TARGET.features
USES_VNNI = LANES == 16 and "+avx512vnni" in TARGET.features


def dot_bfloat16(build: Builder, sums: Any, a: Any, b: Any) -> Any:
    if USES_BFLOAT16:
        return call_llvm(build, "llvm.x86.avx512bf16.dpbf16ps.512", VECTOR, sums, a, b)
    for half in (_upper_half, _lower_half):
        factors = half(build, a), half(build, b)
        sums = call_llvm(build, f"llvm.fmuladd.{SUFFIX}", VECTOR, *factors, sums)
    return sums


def _upper_half(build: Builder, words: Any) -> Any:
    return build.bitcast(build.and_(words, integers(-0x10000)), VECTOR)


def _lower_half(build: Builder, words: Any) -> Any:
    return build.bitcast(build.shl(words, integers(16)), VECTOR)


def start_int8(offsets: Any) -> Any:
    """What the sums of `dot_int8` start from. `offsets` is -128 times the sum of all of a."""
    return offsets if USES_VNNI else integers(0)


def dot_int8(build: Builder, sums: Any, a: Any, b: Any) -> Any:
    """Both hold signed bytes, and those of `a` are never -128."""
    if USES_VNNI:  # it takes one factor as unsigned, so that gets 128 added
        unsigned = build.xor(b, integers(-0x7F7F7F80))
        return call_llvm(build, "llvm.x86.avx512.vpdpbusd.512", INT_VECTOR, sums, unsigned, a)
    for byte in range(4):
        factors = (
            build.ashr(build.shl(words, integers(24 - 8 * byte)), integers(24)) for words in (a, b)
        )
        sums = build.add(sums, build.mul(*factors))
    return sums
