"""Rounds activations to int8, in short blocks with a scale each; see `ops/packing.py`."""

from functools import reduce
from typing import Any, NamedTuple

from numba.core import cgutils

from nntcli.kernels.access import as_words, emit_load, emit_store_bytes, words_of
from nntcli.kernels.lanes import fold_lanes, integers, repeat
from nntcli.kernels.language import (
    FLOAT,
    I32,
    I64,
    INT_VECTOR,
    VECTOR,
    Builder,
    Floats,
    Int32s,
    Ints,
    call_llvm,
    instruction,
    kernel,
)
from nntcli.kernels.movement.kernel import zero_span
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import list_offsets, pieces, share
from nntcli.ops.packing import FILTER_BLOCK, MATRIX_BLOCK, OFFSET, SCALE, VALUES, WORD_BYTES

LARGEST_INT8 = 127
SMALLEST_RANGE = 0x0D80_0000
"""The bits of 2^-100. Smaller blocks are scaled as if they reached it, or the factor overflows."""
ROUNDING = 1.5 * 2**23
"""Adding it rounds to a whole number, which the sum's lowest bits then hold."""

UNROLLED_BLOCKS = sorted({16, 32, MATRIX_BLOCK, FILTER_BLOCK})
"""There is code for blocks of each of these sizes. Others take the next larger."""


class Placement(NamedTuple):
    """Where the rows are. The first two fields are `Walk`s."""

    x_rows: Ints
    out_rows: Ints
    out_start: int  # of the first row
    out_end: int  # of the padding after the last


@kernel
def quantize(
    task: int,
    workspace: Floats,
    out: Int32s,
    x: Floats,
    factors: Floats,
    placement: Placement,
    rows: int,
    task_rows: int,
    run: int,
    block: int,
) -> None:
    """out[rows, blocks, words] from x[rows, run] * factors[run], with zeros between the rows."""
    start, end = share(task, task_rows, rows)
    x_rows, out_rows = as_words(workspace), as_words(workspace) + task_rows
    list_offsets(x_rows, placement.x_rows, start, end - start)
    list_offsets(out_rows, placement.out_rows, start, end - start + 1)
    if start == 0:
        zero_span(words_of(out), placement.out_start)
    if end == rows:
        out_rows[end - start] = placement.out_end - placement.out_start
    block_words = VALUES + block // WORD_BYTES
    row_words = pieces(run, block) * block_words
    for row in range(end - start):
        target = words_of(out) + (placement.out_start + out_rows[row])
        for k in range(0, run, block):
            own_factors = factors + k if factors else factors
            round_block(target, x + (x_rows[row] + k), own_factors, min(block, run - k), block)
            target = target + block_words
        zero_span(target, out_rows[row + 1] - out_rows[row] - row_words)


@instruction
def round_block(
    build: Builder, out: Floats, x: Floats, factors: Floats, count: int, size: int
) -> None:
    """A block of `size` values from x[count] * factors[count], which stay in registers."""
    done = build.append_basic_block()
    for whole in UNROLLED_BLOCKS:
        is_whole = [build.icmp_signed("==", number, I64(whole)) for number in (count, size)]
        with build.if_then(build.and_(*is_whole)):  # a quicker copy of the code, with no masks
            _emit_block(build, out, x, factors, I64(whole), I64(whole), whole)
            build.branch(done)
    for most in UNROLLED_BLOCKS:
        with build.if_then(build.icmp_signed("<=", size, I64(most))):
            _emit_block(build, out, x, factors, count, size, most)
            build.branch(done)
    build.unreachable()
    build.position_at_end(done)


def _emit_block(
    build: Builder, out: Any, x: Any, factors: Any, count: Any, size: Any, most: int
) -> None:
    starts = [I64(start) for start in range(0, most, LANES)]

    def load_all(source: Any) -> list[Any]:
        return [emit_load(build, build.gep(source, [at]), build.sub(count, at)) for at in starts]

    def larger(a: Any, b: Any) -> Any:
        return call_llvm(build, f"llvm.smax.v{LANES}i32", INT_VECTOR, a, b)

    variables = [cgutils.alloca_once_value(build, vector) for vector in load_all(x)]
    with build.if_then(cgutils.is_not_null(build, factors), likely=False):
        for variable, factor in zip(variables, load_all(factors), strict=True):
            build.store(build.fmul(build.load(variable), factor), variable)
    values = [build.load(variable) for variable in variables]

    # Compared as integers, NaN is the largest. So it, or an infinity, becomes the block's scale.
    sizes = [build.and_(build.bitcast(each, INT_VECTOR), integers(0x7FFF_FFFF)) for each in values]
    bits = fold_lanes(build, reduce(larger, sizes, integers(SMALLEST_RANGE)), larger)
    largest = build.bitcast(bits, FLOAT)
    build.store(build.fmul(largest, FLOAT(1 / LARGEST_INT8)), build.gep(out, [I64(SCALE)]))

    factor = repeat(build, build.fdiv(FLOAT(LARGEST_INT8), largest))
    rounding = VECTOR([ROUNDING] * LANES)
    numbers = []
    for at, vector in zip(starts, values, strict=True):
        rounded = build.fadd(build.fmul(vector, factor), rounding)
        numbers.append(build.bitcast(rounded, INT_VECTOR))
        emit_store_bytes(build, build.gep(out, [I64(VALUES)]), at, numbers[-1], build.sub(size, at))
    # The upper bits of the rounded floats add up to a multiple of 2^25, which this product drops.
    total = fold_lanes(build, reduce(build.add, numbers), build.add)
    offset = build.bitcast(build.mul(total, I32(-128)), FLOAT)
    build.store(offset, build.gep(out, [I64(OFFSET)]))
