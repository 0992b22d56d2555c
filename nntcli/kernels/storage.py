"""How kernels load and store each type. Memory may hold any of these; registers hold float32."""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir

from nntcli.kernels.lanes import integers
from nntcli.kernels.language import I16, INT_VECTOR, VECTOR, Builder, call_llvm
from nntcli.kernels.target import CONVERTS_BFLOATS, CONVERTS_HALVES, LANES
from nntcli.ops.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, DType


class BFloatType(ir.Type):
    """LLVM's bfloat16, for which llvmlite has no class."""

    def _to_string(self) -> str:
        return "bfloat"


HALF_VECTOR, HALF_BITS = ir.VectorType(ir.HalfType(), LANES), ir.VectorType(I16, LANES)
BFLOAT_VECTOR = ir.VectorType(BFloatType(), LANES)

DROPPED_BITS = 23 - 10  # of the mantissa, from float32 to float16
REBIAS = (127 - 15) << 23  # the difference between their exponent biases, in float32's position
SMALLEST_NORMAL, HALF_INFINITY, FLOAT_INFINITY = 0x0400, 0x7C00, 0x7F800000


def _unchanged(build: Builder, values: Any) -> Any:
    return values


def _widen_float16(build: Builder, bits: Any) -> Any:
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


def _narrow_float16(build: Builder, values: Any) -> Any:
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


def _widen_bfloat16(build: Builder, bits: Any) -> Any:
    """A bfloat16 is the upper half of a float32."""
    return build.bitcast(build.shl(build.zext(bits, INT_VECTOR), integers(16)), VECTOR)


def _narrow_bfloat16(build: Builder, values: Any) -> Any:
    """The instructions differ only in which NaN they give, and in flushing denormals to zero."""
    if CONVERTS_BFLOATS:
        return build.bitcast(build.fptrunc(values, BFLOAT_VECTOR), HALF_BITS)
    bits = build.bitcast(values, INT_VECTOR)
    is_odd = build.and_(build.lshr(bits, integers(16)), integers(1))
    rounded = build.add(build.add(bits, is_odd), integers(0x7FFF))
    # Rounding the bits of a NaN could turn it into an infinity or a zero.
    is_nan = build.fcmp_unordered("uno", values, values)
    upper = build.select(is_nan, integers(0x7FC0), build.lshr(rounded, integers(16)))
    return build.trunc(upper, HALF_BITS)


def _widen_int32(build: Builder, numbers: Any) -> Any:
    """Exact up to 2^24. Kernels that need larger integers read them through `Int32s`."""
    return build.sitofp(numbers, VECTOR)


def _narrow_int32(build: Builder, values: Any) -> Any:
    """Drops the fraction, and clamps to the range of int32."""
    return call_llvm(build, f"llvm.fptosi.sat.v{LANES}i32.v{LANES}f32", INT_VECTOR, values)


class Storage(NamedTuple):
    """Conversions between a vector of stored values and one of float32, as LLVM IR."""

    widen: Callable[[Builder, Any], Any]
    narrow: Callable[[Builder, Any], Any]  # to a float type, it rounds to nearest even


STORAGE: dict[DType, Storage] = {
    FLOAT32: Storage(_unchanged, _unchanged),
    FLOAT16: Storage(_widen_float16, _narrow_float16),
    BFLOAT16: Storage(_widen_bfloat16, _narrow_bfloat16),
    INT32: Storage(_widen_int32, _narrow_int32),
}
"""A type that is not listed here cannot be given to `load` or `store`."""
