"""Formulas as straight-line code, and that code with its values assigned to a few slots."""

from collections import Counter
from collections.abc import Iterable, Sequence
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple

from nntcli.ops.axes import Table
from nntcli.ops.formula import Formula, Operation, in_order
from nntcli.ops.tensor import View

FUSED = {Operation.ADD: Operation.MULTIPLY_ADD, Operation.SUBTRACT: Operation.NEGATED_MULTIPLY_ADD}


class Line(NamedTuple):
    operation: Operation
    operands: tuple[int, ...]  # earlier lines
    leaf: float = 0  # a constant, or the number of the view that is loaded or stored


class Code(NamedTuple):
    lines: tuple[Line, ...]
    results: tuple[int, ...]


def encode(formulas: Sequence[Formula]) -> tuple[Code, list[View]]:
    """The code, with equal parts merged, and the views that it loads."""
    lines: dict[Line, int] = {}
    views: dict[View, int] = {}
    numbers: dict[Formula, int] = {}
    for part in in_order(formulas):
        leaf = views.setdefault(part.leaf, len(views)) if isinstance(part.leaf, View) else part.leaf
        line = Line(part.operation, tuple(numbers[operand] for operand in part.operands), leaf)
        numbers[part] = lines.setdefault(line, len(lines))
    return Code(tuple(lines), tuple(numbers[formula] for formula in formulas)), list(views)


def decode(code: Code, views: Sequence[View]) -> list[Formula]:
    parts: list[Formula] = []
    for operation, operands, leaf in code.lines:
        source = views[int(leaf)] if operation is Operation.LOAD else leaf
        parts.append(Formula(operation, *(parts[line] for line in operands), leaf=source))
    return [parts[line] for line in code.results]


class Word(IntEnum):
    """Of an instruction."""

    OPERATION = 0
    LEAF = 1
    TARGET = 2
    A = 3
    B = 4
    C = 5
    D = 6
    OUTPUT = 7  # the view that may take the result in the place of a slot, or -1


class Routine(NamedTuple):
    """What the kernel runs. The first `setup` instructions give the same for every tile."""

    instructions: Any  # a Table, which the kernel gets as a pointer
    setup: int
    length: int
    slots: int


@lru_cache(maxsize=512)
def assemble(
    code: Code,
    input_count: int,
    steady_inputs: frozenset[int],
    apart_outputs: frozenset[int] = frozenset(),
) -> Routine:
    """Views are numbered inputs first. `steady_inputs` have the same values in every tile,
    and the first tile is then the largest. `apart_outputs` share no memory with an input."""
    lines = _fuse_draws(_fuse_multiply_add(code), code.results)
    # The first output is stored last, for it alone may overwrite an input.
    for output, result in reversed(list(enumerate(code.results))):
        lines[len(code.lines) + output] = Line(Operation.STORE, (result,), input_count + output)
    steady: dict[int, None] = {}
    for number, (operation, operands, leaf) in lines.items():
        varies = operation in (Operation.LOAD, Operation.DROP) and leaf not in steady_inputs
        varies |= operation in (Operation.STORE, Operation.PRODUCT)
        varies |= bool(operands) and not steady_inputs  # a later tile may be larger
        if not varies and all(operand in steady for operand in operands):
            steady[number] = None
    order = [*steady, *(number for number in lines if number not in steady)]

    direct = _direct_outputs(code, order[-len(code.results) - 1], apart_outputs)
    uses = Counter(operand for line in lines.values() for operand in line.operands)
    slots: dict[int, int] = {}
    free: list[int] = []
    words: list[float] = []
    slot_count = 0
    for number in order:
        operation, operands, leaf = lines[number]
        uses.subtract(operands)
        free += [slots[n] for n in dict.fromkeys(operands) if not uses[n] and n not in steady]
        if operation is not Operation.STORE:
            slots[number] = free.pop() if free else slot_count
            slot_count = max(slot_count, slots[number] + 1)
        output = input_count + direct[number] if number in direct and number not in steady else -1
        sources = [slots[operand] for operand in operands] or [0]
        words += [operation, leaf, slots.get(number, 0), *(sources * 4)[:4], output]
    return Routine(Table(words), len(steady), len(order), slot_count)


def _direct_outputs(code: Code, last: int, apart: frozenset[int]) -> dict[int, int]:
    """The lines that may write straight to an output, because nothing still reads that memory."""
    has_copy = any(code.lines[line].operation is Operation.LOAD for line in code.results)
    is_last_safe = len(code.results) == 1 or not has_copy
    return {
        line: output
        for output, line in enumerate(code.results)
        if output in apart or (line == last and is_last_safe)
    }


def _fuse_multiply_add(code: Code) -> dict[int, Line]:
    """Each instruction is a pass over a tile, so one fewer is time saved."""
    uses = Counter([*code.results, *_operands(code.lines)])
    lines = dict(enumerate(code.lines))
    for number, line in enumerate(code.lines):
        fused = FUSED.get(line.operation)
        for place in ((1, 0) if line.operation is Operation.ADD else (1,)) if fused else ():
            product, other = line.operands[place], line.operands[1 - place]
            if fused and lines[product].operation is Operation.MULTIPLY and uses[product] == 1:
                lines[number] = Line(fused, (*lines.pop(product).operands, other))
                break
    return lines


def _fuse_draws(lines: dict[int, Line], results: Iterable[int]) -> dict[int, Line]:
    """DROP names the view of its noise and draws it itself, while its other operand arrives."""
    for number, line in lines.items():
        if line.operation is Operation.DROP:
            x, noise, *constants = line.operands
            lines[number] = Line(line.operation, (x, x, *constants), lines[noise].leaf)
    used = {*results, *_operands(lines.values())}
    return {number: line for number, line in lines.items() if number in used}


def _operands(lines: Iterable[Line]) -> list[int]:
    return [operand for line in lines for operand in line.operands]
