"""Assembles what the formula interpreter runs: a routine of instructions, and a table of operands.

Maps and the epilogues of products both use it. Like a schedule, it needs no Numba.
"""

from collections import Counter
from collections.abc import Iterable
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple
from zlib import crc32

from nntcli.ops.axes import Table, Walk
from nntcli.ops.controls import CLOCK
from nntcli.ops.dividing import round_up
from nntcli.ops.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, NOISE, POSITION, DType
from nntcli.ops.formula import Operation
from nntcli.ops.map import Code, Line
from nntcli.ops.tensor import View

TYPE_CODES = {
    dtype: code for code, dtype in enumerate((FLOAT32, FLOAT16, BFLOAT16, INT32, POSITION, NOISE))
}
"""The types that the interpreter can load and store, and their numbers in a table of operands."""

Lines = dict[int, Line]
"""By their numbers in the `Code`. Fusing two lines leaves a gap."""


class Field(IntEnum):
    """The words of one entry in a table of operands."""

    TYPE = 0
    ADDRESS = 1  # for noise, that of the clock
    ORIGIN = 2  # a virtual view's offset
    STREAM = 3  # for noise
    PLANES = 4
    ROW_STRIDE = 5
    COLUMN_STRIDE = 6


class Word(IntEnum):
    """The words of one instruction."""

    OPERATION = 0
    LEAF = 1  # a constant, or the number of an operand
    TARGET = 2  # the slot of the result
    A = 3  # this and the next three: the slots of the arguments
    B = 4
    C = 5
    D = 6
    OUTPUT = 7  # an operand that the result may be written to in place of the slot, or -1


class Routine(NamedTuple):
    """The first `setup` instructions have the same results for every tile, so they run once."""

    instructions: Any  # a Table, which the kernel gets as a pointer
    setup: int
    length: int
    slots: int


def operand(
    view: View, planes: Walk, row_stride: int, column_stride: int, dtype: DType | None = None
) -> tuple[object, ...]:
    """An entry for a table of operands. With `dtype`, the view's bits are taken as that type."""
    dtype = dtype or view.tensor.dtype
    if dtype not in TYPE_CODES:
        raise TypeError(f"a formula cannot load or store '{view.tensor.name}', which is {dtype}")
    address = {POSITION: None, NOISE: CLOCK}.get(dtype, view)
    stream = stream_of(view) if dtype is NOISE else 0
    return TYPE_CODES[dtype], address, view.offset, stream, planes, row_stride, column_stride


def stream_of(noise: View) -> int:
    """It follows from the name alone, so adding a layer does not change other layers' noise."""
    return crc32(noise.tensor.name.encode())


def slot_bytes(routine: Routine, slot_floats: int) -> int:
    """The interpreter's workspace: a pointer for each slot, and then the slots."""
    return 8 * round_up(routine.slots, 8) + 4 * routine.slots * slot_floats


@lru_cache(maxsize=512)
def assemble(
    code: Code,
    input_count: int,
    invariant_inputs: frozenset[int],
    unshared_outputs: frozenset[int] = frozenset(),
) -> Routine:
    """Orders the lines, and gives each result a slot. Operands are the inputs, then the outputs.

    `invariant_inputs` have the same values in every tile. If there are any, a task's first tile
    must be its largest. `unshared_outputs` share no memory with an input.
    """
    lines = _fuse_noise(_fuse_multiply_add(code), code.results)
    # The first output is stored last, because it alone may overwrite an input.
    for output, result in reversed(list(enumerate(code.results))):
        lines[len(code.lines) + output] = Line(Operation.STORE, (result,), input_count + output)
    setup = _invariant_lines(lines, invariant_inputs)
    order = sorted(lines, key=lambda number: number not in setup)
    direct = _direct_outputs(code, order[-len(code.results) - 1], unshared_outputs)
    slots = _allocate_slots(lines, order, setup)

    words: list[float] = []
    for number in order:
        operation, arguments, leaf = lines[number]
        output = input_count + direct[number] if number in direct and number not in setup else -1
        sources = [slots[argument] for argument in arguments] or [0]
        sources += sources[:1] * (4 - len(sources))  # the interpreter looks up all four
        words += [operation, leaf, slots.get(number, 0), *sources, output]
    return Routine(Table(words), len(setup), len(order), max(slots.values()) + 1)


def _invariant_lines(lines: Lines, invariant_inputs: frozenset[int]) -> set[int]:
    """The lines whose results are the same for every tile."""
    invariant: set[int] = set()
    for number, (operation, arguments, leaf) in lines.items():
        if operation in (Operation.STORE, Operation.PRODUCT):
            continue
        if operation in (Operation.LOAD, Operation.DROP) and leaf not in invariant_inputs:
            continue
        if arguments and not invariant_inputs:
            continue  # a later tile may be larger than the first, and only constants fill a slot
        if invariant.issuperset(arguments):
            invariant.add(number)
    return invariant


def _allocate_slots(lines: Lines, order: list[int], setup: set[int]) -> dict[int, int]:
    """The slot of each result. It is reused after the result's last use, unless that is setup."""
    uses = Counter(_arguments(lines.values()))
    slots: dict[int, int] = {}
    free: list[int] = []
    slot_count = 0
    for number in order:
        operation, arguments, _ = lines[number]
        uses.subtract(arguments)
        free += [slots[n] for n in dict.fromkeys(arguments) if not uses[n] and n not in setup]
        if operation is not Operation.STORE:
            slots[number] = free.pop() if free else slot_count
            slot_count = max(slot_count, slots[number] + 1)
    return slots


def _direct_outputs(code: Code, last: int, unshared: frozenset[int]) -> dict[int, int]:
    """The lines that may write straight to an output, because nothing still reads that memory."""
    has_copy = any(code.lines[line].operation is Operation.LOAD for line in code.results)
    is_last_safe = len(code.results) == 1 or not has_copy
    return {
        line: output
        for output, line in enumerate(code.results)
        if output in unshared or (line == last and is_last_safe)
    }


def _fuse_multiply_add(code: Code) -> Lines:
    """Joins a product to the sum that alone uses it, which saves one pass over each tile."""
    uses = Counter([*code.results, *_arguments(code.lines)])
    lines = dict(enumerate(code.lines))
    for number, line in enumerate(code.lines):
        if line.operation is Operation.ADD:
            fused, orders = Operation.MULTIPLY_ADD, [line.operands[::-1], line.operands]
        elif line.operation is Operation.SUBTRACT:
            fused, orders = Operation.NEGATED_MULTIPLY_ADD, [line.operands[::-1]]
        else:
            continue
        for product, other in orders:
            if lines[product].operation is Operation.MULTIPLY and uses[product] == 1:
                lines[number] = Line(fused, (*lines.pop(product).operands, other))
                break
    return lines


def _fuse_noise(lines: Lines, results: Iterable[int]) -> Lines:
    """DROP generates its noise itself, so it gets the operand's number and needs no LOAD."""
    for number, line in lines.items():
        if line.operation is Operation.DROP:
            x, noise, *constants = line.operands
            lines[number] = Line(line.operation, (x, x, *constants), lines[noise].leaf)
    used = {*results, *_arguments(lines.values())}
    return {number: line for number, line in lines.items() if number in used}


def _arguments(lines: Iterable[Line]) -> list[int]:
    return [argument for line in lines for argument in line.operands]
