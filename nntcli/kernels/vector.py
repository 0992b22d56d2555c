"""Vector primitives, in LLVM IR that every target can translate."""

import math
import operator
from functools import partial
from typing import Any

from llvmlite import ir
from numba import extending, types

from nntcli.kernels.lanes import SUFFIX, first_lanes, fold_lanes, integers, repeat
from nntcli.kernels.language import (
    I64,
    INT_VECTOR,
    NUMBA_TYPES,
    VECTOR,
    Builder,
    Lanes,
    Mask,
    RegisterType,
    Vector,
    call_llvm,
    define_operator,
    instruction,
)
from nntcli.kernels.target import LANES

MANTISSA_BITS, EXPONENT_BIAS = 23, 127


@instruction
def keep_first(build: Builder, value: Vector, count: int, others: Lanes) -> Vector:
    """The first `count` lanes of `value`, then those of `others`."""
    capped = call_llvm(build, "llvm.smin.i64", I64, count, I64(LANES))
    return build.select(first_lanes(build, capped), value, others)


@instruction
def splat(build: Builder, value: Lanes) -> Vector:
    """A vector with the value in every lane."""
    return value  # type: ignore[return-value]


@instruction
def where(build: Builder, mask: Mask, if_true: Lanes, if_false: Lanes) -> Vector:
    return build.select(mask, if_true, if_false)


@instruction
def equal(build: Builder, a: Lanes, b: Lanes) -> Mask:
    return build.fcmp_ordered("==", a, b)


@instruction
def is_nan(build: Builder, x: Vector) -> Mask:
    return build.fcmp_unordered("uno", x, x)


def _larger(build: Builder, a: Any, b: Any) -> Any:
    return build.select(build.fcmp_ordered(">", a, b), a, b)


@instruction
def maximum(build: Builder, bound: Lanes, x: Lanes) -> Vector:
    """NaN in `x` is kept; NaN in `bound` is not."""
    return _larger(build, bound, x)


@instruction
def minimum(build: Builder, bound: Lanes, x: Lanes) -> Vector:
    """NaN in `x` is kept; NaN in `bound` is not."""
    return build.select(build.fcmp_ordered("<", bound, x), bound, x)


@instruction
def sqrt(build: Builder, x: Lanes) -> Vector:
    return call_llvm(build, f"llvm.sqrt.{SUFFIX}", VECTOR, x)


@instruction
def absolute(build: Builder, x: Vector) -> Vector:
    return call_llvm(build, f"llvm.fabs.{SUFFIX}", VECTOR, x)


@instruction
def nearest_integer(build: Builder, x: Vector) -> Vector:
    return call_llvm(build, f"llvm.roundeven.{SUFFIX}", VECTOR, x)


@instruction
def floor(build: Builder, x: Vector) -> Vector:
    return call_llvm(build, f"llvm.floor.{SUFFIX}", VECTOR, x)


@instruction
def subtract_half_turns(build: Builder, x: Vector, half_turns: Vector) -> Vector:
    """x - half_turns * pi, in double precision, since most of the digits cancel."""
    doubles = ir.VectorType(ir.DoubleType(), LANES)
    angle = build.fmul(build.fpext(half_turns, doubles), doubles([math.pi] * LANES))
    return build.fptrunc(build.fsub(build.fpext(x, doubles), angle), VECTOR)


@instruction
def as_count(build: Builder, x: Vector) -> Vector:
    """Converts lanes that hold the bits of a small integer, which look like a denormal float."""
    bits = build.bitcast(x, INT_VECTOR)
    is_integer = build.icmp_unsigned("<", bits, integers(2**MANTISSA_BITS))
    return build.select(is_integer, build.sitofp(bits, VECTOR), x)


@instruction
def power_of_two(build: Builder, exponent: Vector) -> Vector:
    """For whole exponents; -127 gives 0 and 128 infinity."""
    # Adding 2^23 leaves the integer in the low bits, and is defined for NaN too.
    biased = build.fadd(exponent, VECTOR([2.0**MANTISSA_BITS + EXPONENT_BIAS] * LANES))
    bits = build.shl(build.bitcast(biased, INT_VECTOR), integers(MANTISSA_BITS))
    return build.bitcast(bits, VECTOR)


@instruction
def binary_exponent(build: Builder, x: Vector) -> Vector:
    """floor(log2(x)), for positive normal x."""
    biased = build.lshr(build.bitcast(x, INT_VECTOR), integers(MANTISSA_BITS))
    return build.sitofp(build.sub(biased, integers(EXPONENT_BIAS)), VECTOR)


@instruction
def reverse(build: Builder, x: Vector) -> Vector:
    return build.shuffle_vector(x, x, INT_VECTOR(list(range(LANES))[::-1]))


@instruction
def sum_lanes(build: Builder, x: Vector) -> float:
    return fold_lanes(build, x, build.fadd)


@instruction
def largest_lane(build: Builder, x: Vector) -> float:
    return fold_lanes(build, x, partial(_larger, build))


@extending.lower_cast(types.Number, RegisterType)
def _repeat_number(context: Any, build: Builder, source: Any, target: Any, value: Any) -> Any:
    return repeat(build, context.cast(build, value, source, types.float32))


def _define_arithmetic() -> None:
    vector, mask = NUMBA_TYPES[Vector], NUMBA_TYPES[Mask]
    for name, opcode in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
        # "contract" allows fused multiply-add and nothing else.
        emit = partial(getattr(ir.IRBuilder, opcode), flags=("contract",))
        for function in (getattr(operator, name), getattr(operator, f"i{name}")):
            define_operator(function, vector(vector, vector), emit, vector)
    define_operator(operator.neg, vector(vector), ir.IRBuilder.fneg, vector)
    define_operator(
        operator.lt, mask(vector, vector), lambda build, a, b: build.fcmp_ordered("<", a, b), vector
    )
    define_operator(
        operator.gt, mask(vector, vector), lambda build, a, b: build.fcmp_ordered(">", a, b), vector
    )


_define_arithmetic()
