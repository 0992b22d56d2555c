"""Loops of nothing but the instructions that the register tiles multiply with."""

from collections.abc import Callable
from functools import reduce
from typing import Any

from numba.core import cgutils

from nntcli.executable.target import WIDENING
from nntcli.kernels.lanes import SUFFIX, repeat
from nntcli.kernels.language import (
    FLOAT,
    I32,
    INT_VECTOR,
    VECTOR,
    Builder,
    Floats,
    call_llvm,
    instruction,
    kernel,
)
from nntcli.kernels.matmul.blocking import TILE_ROWS
from nntcli.kernels.matmul.dots import BYTES, INT8_DOT, dot_bfloat16
from nntcli.kernels.matmul.tile import TILE_VECTORS
from nntcli.kernels.target import LANES, TARGET

SUMS = TILE_ROWS * TILE_VECTORS
"""As many as a tile has, so that no instruction waits for the one before."""


def _emit_rounds(
    build: Builder, out: Any, rounds: Any, kind: Any, depth: int, dot: Callable[[Any, Any], Any]
) -> None:
    """`dot(sums, factor)` adds `depth` products to each lane of a vector of type `kind`.

    Where multiplying is an instruction of its own, the sums must be the other factor. Otherwise
    LLVM would move that instruction out of the loop.
    """
    zero = repeat(build, build.bitcast(build.load(out), I32))  # unknown to LLVM
    factor = build.bitcast(zero, kind)
    # LLVM would compute equal sums only once.
    starts = (build.bitcast(VECTOR(float(number + 1)), kind) for number in range(SUMS))
    sums = [cgutils.alloca_once_value(build, start) for start in starts]
    with cgutils.for_range(build, rounds):
        for total in sums:
            build.store(dot(build.load(total), factor), total)
    # It would also drop sums that are never used. They add nothing, since `zero` masks them.
    results = (build.bitcast(build.load(total), INT_VECTOR) for total in sums)
    used = reduce(build.and_, results, zero)
    nothing = call_llvm(build, f"llvm.vector.reduce.or.v{LANES}i32", I32, used)
    flops = build.fmul(build.sitofp(rounds, FLOAT), FLOAT(2 * depth * LANES * SUMS))
    build.store(build.fadd(flops, build.sitofp(nothing, FLOAT)), out)


@instruction
def repeat_float32(build: Builder, out: Floats, rounds: int) -> None:
    def dot(sums: Any, factor: Any) -> Any:
        return call_llvm(build, f"llvm.fmuladd.{SUFFIX}", VECTOR, sums, factor, sums)

    _emit_rounds(build, out, rounds, VECTOR, 1, dot)


@instruction
def repeat_pairs(build: Builder, out: Floats, rounds: int) -> None:
    def dot(sums: Any, factor: Any) -> Any:
        return dot_bfloat16(build, sums, factor, factor)

    _emit_rounds(build, out, rounds, VECTOR, 2, dot)


@instruction
def repeat_int8(build: Builder, out: Floats, rounds: int) -> None:
    def dot(sums: Any, factor: Any) -> Any:
        return INT8_DOT.dot(build, sums, build.bitcast(sums, BYTES), build.bitcast(factor, BYTES))

    _emit_rounds(build, out, rounds, INT_VECTOR, INT8_DOT.depth, dot)


repeat_bfloat16 = repeat_float32 if TARGET.bfloat16 == WIDENING else repeat_pairs


@kernel
def peak_float32(task: int, flops_done: Floats, rounds: int) -> None:
    repeat_float32(flops_done + task, rounds)


@kernel
def peak_bfloat16(task: int, flops_done: Floats, rounds: int) -> None:
    repeat_bfloat16(flops_done + task, rounds)


@kernel
def peak_int8(task: int, flops_done: Floats, rounds: int) -> None:
    repeat_int8(flops_done + task, rounds)
