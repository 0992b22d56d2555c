"""Conversions between vectors of float32 and the bits of float16, rounding to nearest even."""

from typing import Any

from llvmlite import ir

from nntcli.kernels.lanes import integers
from nntcli.kernels.language import I16, INT_VECTOR, VECTOR, Builder
from nntcli.kernels.target import CONVERTS_HALVES, LANES

HALF_VECTOR, HALF_BITS = ir.VectorType(ir.HalfType(), LANES), ir.VectorType(I16, LANES)

DROPPED_BITS = 23 - 10
REBIAS = (127 - 15) << 23
SMALLEST_NORMAL, HALF_INFINITY, FLOAT_INFINITY = 0x0400, 0x7C00, 0x7F800000


def widen(build: Builder, bits: Any) -> Any:
    if CONVERTS_HALVES:
        return build.fpext(build.bitcast(bits, HALF_VECTOR), VECTOR)
    bits = build.zext(bits, INT_VECTOR)
    size = build.and_(bits, integers(0x7FFF))
    is_finite = build.icmp_signed("<", size, integers(HALF_INFINITY))
    bias = build.select(is_finite, integers(REBIAS), integers(2 * REBIAS))
    normal = build.add(build.shl(size, integers(DROPPED_BITS)), bias)
    tiny = build.bitcast(
        build.fmul(build.sitofp(size, VECTOR), VECTOR([2.0**-24] * LANES)), INT_VECTOR
    )
    size = build.select(build.icmp_signed("<", size, integers(SMALLEST_NORMAL)), tiny, normal)
    sign = build.shl(build.and_(bits, integers(0x8000)), integers(16))
    return build.bitcast(build.or_(size, sign), VECTOR)


def narrow(build: Builder, values: Any) -> Any:
    if CONVERTS_HALVES:
        return build.bitcast(build.fptrunc(values, HALF_VECTOR), HALF_BITS)
    bits = build.bitcast(values, INT_VECTOR)
    size = build.and_(bits, integers(0x7FFFFFFF))
    is_odd = build.and_(build.lshr(size, integers(DROPPED_BITS)), integers(1))
    rounded = build.add(build.add(size, is_odd), integers(2 ** (DROPPED_BITS - 1) - 1 - REBIAS))
    normal = build.ashr(rounded, integers(DROPPED_BITS))
    # Adding 0.5 rounds to the spacing of denormal halves, and leaves their bits at the bottom.
    shifted = build.fadd(build.bitcast(size, VECTOR), VECTOR([0.5] * LANES))
    result = build.and_(build.bitcast(shifted, INT_VECTOR), integers(0xFFFF))
    for is_larger, larger in (
        (build.icmp_signed(">=", normal, integers(SMALLEST_NORMAL + 1)), normal),
        (build.icmp_signed(">", normal, integers(HALF_INFINITY)), integers(HALF_INFINITY)),
        (build.icmp_signed(">", size, integers(FLOAT_INFINITY)), integers(0x7E00)),
    ):
        result = build.select(is_larger, larger, result)
    sign = build.and_(build.lshr(bits, integers(16)), integers(0x8000))
    return build.trunc(build.or_(result, sign), HALF_BITS)
