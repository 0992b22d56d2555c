"""A comb meets a block of windows, for one vector of filters. Unrolled as LLVM IR, in registers.

Each cell is loaded once. It serves one window under the comb's first tooth, and the two windows
before it under the others: up to 24 multiplications for 10 loads.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from numba import types
from numba.core import cgutils

from nntcli.kernels.access import emit_load, emit_masked_load, emit_prefetch, emit_store
from nntcli.kernels.lanes import SUFFIX, permute
from nntcli.kernels.language import (
    I64,
    NUMBA_TYPES,
    VECTOR,
    Builder,
    Floats,
    Vector,
    call_llvm,
    instruction,
)
from nntcli.kernels.target import LANES
from nntcli.ops.depthwise import BLOCK_WINDOWS, TEETH

MIDDLE = range(1, BLOCK_WINDOWS - 1)
"""The steps that most lines have, even at an edge of the image. One test serves them all."""


class Block(Protocol):
    """A vector for each of BLOCK_WINDOWS windows."""


NUMBA_TYPES[Block] = types.UniTuple(NUMBA_TYPES[Vector], BLOCK_WINDOWS)


class Line(NamedTuple):
    """Has a vector at `start + step * stride` for each step whose bit is set in `steps`."""

    start: Floats
    stride: int
    steps: int


class Picks(NamedTuple):
    """How a vector of filters finds its cells: lane i reads number `lanes[i]` of the `span`."""

    is_needed: bool  # or else it reads a whole vector as it is
    span: int
    lanes: Vector


def _place(build: Builder, line: Line, step: int) -> Any:
    return build.gep(line.start, [build.mul(I64(step), line.stride)])


def _present(build: Builder, line: Line, count: int) -> Iterator[tuple[int, Any]]:
    """Each step and its place. What the caller emits for it runs only if the line has it."""

    def has(some: range) -> Any:
        bits = I64(sum(1 << step for step in some))
        return build.icmp_unsigned("==", build.and_(line.steps, bits), bits)

    def tested(some: range) -> Iterator[tuple[int, Any]]:
        for step in some:
            with build.if_then(has(range(step, step + 1)), likely=True):
                yield step, _place(build, line, step)

    yield from tested(range(MIDDLE.start))
    with build.if_else(has(MIDDLE), likely=True) as (whole, part):
        with whole:
            yield from ((step, _place(build, line, step)) for step in MIDDLE)
        with part:
            yield from tested(MIDDLE)
    yield from tested(range(MIDDLE.stop, count))


def _each_length(build: Builder, taps: Line) -> Iterator[int]:
    """Each number of teeth. What the caller emits for it runs only for a comb that has so many."""
    for teeth in range(1, TEETH + 1):
        with build.if_then(build.icmp_signed("==", taps.steps, I64(2**teeth - 1))):
            yield teeth


def _read_cell(build: Builder, place: Any, picks: Picks) -> Any:
    cell = cgutils.alloca_once(build, VECTOR)
    with build.if_else(picks.is_needed) as (picked, whole):
        with picked:
            span = emit_masked_load(build, place, picks.span)
            build.store(permute(build, span, picks.lanes), cell)
        with whole:
            build.store(emit_load(build, place, I64(LANES)), cell)
    return build.load(cell)


def _meetings(
    build: Builder, cells: Line, teeth: int, picks: Picks
) -> Iterator[tuple[int, int, Any]]:
    """Each window and tooth, and the cell under it."""
    for step, place in _present(build, cells, BLOCK_WINDOWS + teeth - 1):
        cell = _read_cell(build, place, picks)
        for tooth in range(teeth):
            if 0 <= step - tooth < BLOCK_WINDOWS:
                yield step - tooth, tooth, cell


def _variables(build: Builder, values: list[Any]) -> list[Any]:
    return [cgutils.alloca_once_value(build, value) for value in values]


def _block_of(build: Builder, variables: list[Any]) -> Any:
    return cgutils.pack_array(build, [build.load(variable) for variable in variables])


def _add_product(build: Builder, total: Any, a: Any, b: Any) -> None:
    build.store(call_llvm(build, f"llvm.fmuladd.{SUFFIX}", VECTOR, a, b, build.load(total)), total)


@instruction
def fetch_block(build: Builder, start: Floats, stride: int) -> None:
    for window in range(BLOCK_WINDOWS):
        emit_prefetch(build, _place(build, Line(start, stride, 0), window), will_write=False)


@instruction
def load_block(build: Builder, source: Line, lanes: int) -> Block:
    block = _variables(build, [VECTOR(None)] * BLOCK_WINDOWS)
    for window, place in _present(build, source, BLOCK_WINDOWS):
        build.store(emit_masked_load(build, place, lanes), block[window])
    return _block_of(build, block)


@instruction
def repeat_block(build: Builder, value: Vector) -> Block:
    return cgutils.pack_array(build, [value] * BLOCK_WINDOWS)


@instruction
def store_block(build: Builder, target: Line, block: Block, lanes: int) -> None:
    for window, place in _present(build, target, BLOCK_WINDOWS):
        emit_store(build, place, build.extract_value(block, window), lanes)


@instruction
def apply_comb(
    build: Builder, sums: Block, cells: Line, taps: Line, picks: Picks, lanes: int
) -> Block:
    """sums[window] + the sum over teeth of cells[window + tooth] * taps[tooth]"""
    totals = _variables(build, cgutils.unpack_tuple(build, sums))
    for teeth in _each_length(build, taps):
        weights = [
            emit_masked_load(build, _place(build, taps, tooth), lanes) for tooth in range(teeth)
        ]
        for window, tooth, cell in _meetings(build, cells, teeth, picks):
            _add_product(build, totals[window], cell, weights[tooth])
    return _block_of(build, totals)


@instruction
def add_comb_gradient(
    build: Builder, taps: Line, cells: Line, dy: Block, picks: Picks, lanes: int
) -> None:
    """taps[tooth] += the sum over windows of cells[window + tooth] * dy[window]"""
    for teeth in _each_length(build, taps):
        totals = _variables(build, [VECTOR(None)] * teeth)
        for window, tooth, cell in _meetings(build, cells, teeth, picks):
            _add_product(build, totals[tooth], cell, build.extract_value(dy, window))
        for tooth, total in enumerate(totals):
            place = _place(build, taps, tooth)
            total = build.fadd(emit_masked_load(build, place, lanes), build.load(total))
            emit_store(build, place, total, lanes)
