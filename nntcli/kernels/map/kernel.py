"""Evaluates a `Routine` on one tile of its views.

Each instruction sweeps the whole tile, so that choosing it costs little. Values wait in slots that
fit the nearest cache; a view that already has a slot's form is read where it lies.
"""

from typing import NamedTuple

from nntcli.kernels import functions
from nntcli.kernels.access import (
    PREFETCH_FLOATS,
    address_of,
    as_words,
    float_in,
    floats_at,
    halves_at,
    load,
    load_one,
    prefetch,
    store,
    store_one,
    words_at,
)
from nntcli.kernels.language import Floats, Ints, Vector, helper, kernel
from nntcli.kernels.map.routine import Field, Routine, Source, Word
from nntcli.kernels.map.schedule import MAX_TILE_ROWS, Tiling
from nntcli.kernels.random import key_of, ramp, uniform
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import list_multiples, offset_of, pieces, share
from nntcli.kernels.vector import as_count, floor, maximum, minimum, reverse, sqrt, where
from nntcli.ops.formula import Operation

OPERATION, LEAF, TARGET, A, B, C, D, OUTPUT = map(int, Word)
SOURCE, ADDRESS, ORIGIN, STREAM, PLANES, ROW_STRIDE, COLUMN_STRIDE = map(int, Field)
WORDS, FIELDS = len(Word), len(Field)
ROWS_AHEAD = 8  # are fetched, since the CPU does not follow rows that have gaps between them


class Tile(NamedTuple):
    """Row i is `top + rows[i]` times a view's row stride into its plane."""

    plane: int
    top: int
    rows: Ints
    spacing: int  # of the rows, if it is even; otherwise 0
    height: int
    left: int
    width: int
    pitch: int  # from one row of a slot to the next


@helper
def listed_tile(plane: int, rows: Ints, height: int, left: int, width: int, pitch: int) -> Tile:
    spacing = rows[1] - rows[0] if height > 1 else 0
    for i in range(2, height):
        spacing = spacing if rows[i] - rows[i - 1] == spacing else 0
    return Tile(plane, 0, rows, spacing, height, left, width, pitch)


@helper
def calculate(operation: int, a: Vector, b: Vector, c: Vector, d: Vector) -> Vector:
    if operation == Operation.ADD.value:
        return a + b
    if operation == Operation.SUBTRACT.value:
        return a - b
    if operation == Operation.MULTIPLY.value:
        return a * b
    if operation == Operation.MULTIPLY_ADD.value:
        return a * b + c
    if operation == Operation.MULTIPLY_DEDUCT.value:
        return c - a * b
    if operation == Operation.DIVIDE.value:
        return a / b
    if operation == Operation.MAXIMUM.value:
        return maximum(a, b)
    if operation == Operation.MINIMUM.value:
        return minimum(a, b)
    if operation == Operation.IF_GREATER.value:
        return where(a > b, c, d)
    if operation == Operation.CLAMP.value:
        return minimum(d, maximum(0, a * b + c))
    if operation == Operation.CLAMP_DERIVATIVE.value:
        return a * where(minimum(b, d - b) > 0, c, 0)
    if operation == Operation.HARD_SWISH.value:
        return a * minimum(1, maximum(0, a * (1 / 6) + 0.5))
    if operation == Operation.HARD_SWISH_DERIVATIVE.value:
        return a * where(b > -3, where(b < 3, b * (1 / 3) + 0.5, 1), 0)
    if operation == Operation.SIGMOID.value:
        return functions.sigmoid(a)
    if operation == Operation.TANH.value:
        return functions.tanh(a)
    if operation == Operation.LEAK.value:
        return a * where(b < 0, c, 1)
    if operation == Operation.SWISH.value:
        return a * functions.sigmoid(a)
    if operation == Operation.SWISH_DERIVATIVE.value:
        gate = functions.sigmoid(b)
        return a * (gate + b * (gate - gate * gate))
    if operation == Operation.GELU.value:
        return a * functions.normal(a)[0]
    if operation == Operation.GELU_DERIVATIVE.value:
        below, density = functions.normal(b)
        return a * (below + b * density)
    if operation == Operation.EXP.value:
        return functions.exp(a)
    if operation == Operation.ELU.value:
        return where(a > 0, c * a, b * functions.expm1(a))
    if operation == Operation.ELU_DERIVATIVE.value:
        return a * where(b > 0, d, b + c)
    if operation == Operation.LOG.value:
        return functions.log(a)
    if operation == Operation.POWER.value:
        return functions.exp(b * functions.log(a))
    if operation == Operation.SOFTPLUS.value:
        return functions.softplus(a)
    if operation == Operation.SQRT.value:
        return sqrt(a)
    if operation == Operation.FLOOR.value:
        return floor(a)
    if operation == Operation.COUNT.value:
        return as_count(a)
    if operation == Operation.TAN.value:
        return functions.sine(a, 0.0) / functions.sine(a, 0.5)
    return functions.sine(a, b)


Sources = tuple[Floats, Floats, Floats, Floats]


@helper
def sweep(operation: int, out: Floats, sources: Sources, count: int) -> None:
    a, b, c, d = sources
    for i in range(0, count, LANES):
        if operation == Operation.IF_GREATER.value:  # its masked loads wait for the comparison
            prefetch(c + (i + PREFETCH_FLOATS))
        values = load(a + i, LANES), load(b + i, LANES), load(c + i, LANES), load(d + i, LANES)
        store(out + i, calculate(operation, *values), LANES)


@helper
def execute(operation: int, out: Floats, sources: Sources, count: int) -> None:
    # Each common operation gets a loop of its own, with its constants in registers.
    if operation == Operation.ADD.value:
        sweep(Operation.ADD.value, out, sources, count)
    elif operation == Operation.SUBTRACT.value:
        sweep(Operation.SUBTRACT.value, out, sources, count)
    elif operation == Operation.MULTIPLY.value:
        sweep(Operation.MULTIPLY.value, out, sources, count)
    elif operation == Operation.MULTIPLY_ADD.value:
        sweep(Operation.MULTIPLY_ADD.value, out, sources, count)
    elif operation == Operation.MULTIPLY_DEDUCT.value:
        sweep(Operation.MULTIPLY_DEDUCT.value, out, sources, count)
    elif operation == Operation.DIVIDE.value:
        sweep(Operation.DIVIDE.value, out, sources, count)
    elif operation == Operation.MAXIMUM.value:
        sweep(Operation.MAXIMUM.value, out, sources, count)
    elif operation == Operation.IF_GREATER.value:
        sweep(Operation.IF_GREATER.value, out, sources, count)
    elif operation == Operation.CLAMP.value:
        sweep(Operation.CLAMP.value, out, sources, count)
    elif operation == Operation.CLAMP_DERIVATIVE.value:
        sweep(Operation.CLAMP_DERIVATIVE.value, out, sources, count)
    elif operation == Operation.HARD_SWISH.value:
        sweep(Operation.HARD_SWISH.value, out, sources, count)
    elif operation == Operation.HARD_SWISH_DERIVATIVE.value:
        sweep(Operation.HARD_SWISH_DERIVATIVE.value, out, sources, count)
    elif operation == Operation.SIGMOID.value:
        sweep(Operation.SIGMOID.value, out, sources, count)
    elif operation == Operation.TANH.value:
        sweep(Operation.TANH.value, out, sources, count)
    elif operation == Operation.LEAK.value:
        sweep(Operation.LEAK.value, out, sources, count)
    elif operation == Operation.SWISH.value:
        sweep(Operation.SWISH.value, out, sources, count)
    elif operation == Operation.SWISH_DERIVATIVE.value:
        sweep(Operation.SWISH_DERIVATIVE.value, out, sources, count)
    elif operation == Operation.GELU.value:
        sweep(Operation.GELU.value, out, sources, count)
    elif operation == Operation.GELU_DERIVATIVE.value:
        sweep(Operation.GELU_DERIVATIVE.value, out, sources, count)
    elif operation == Operation.EXP.value:
        sweep(Operation.EXP.value, out, sources, count)
    elif operation == Operation.ELU.value:
        sweep(Operation.ELU.value, out, sources, count)
    elif operation == Operation.ELU_DERIVATIVE.value:
        sweep(Operation.ELU_DERIVATIVE.value, out, sources, count)
    else:
        sweep(operation, out, sources, count)


@helper
def corner_of(view: Ints, tile: Tile) -> int:
    plane = offset_of(words_at(view[PLANES]), tile.plane)
    return plane + tile.top * view[ROW_STRIDE] + tile.left * view[COLUMN_STRIDE]


@helper
def read_tile(slot: Floats, source: Floats, view: Ints, tile: Tile) -> None:
    stride = view[COLUMN_STRIDE]
    for i in range(tile.height):
        row, target = source + tile.rows[i] * view[ROW_STRIDE], slot + i * tile.pitch
        room = (tile.height - i) * tile.pitch  # a row may spill into the next, but not past the end
        if stride == 1:
            for j in range(0, tile.width, LANES):
                prefetch(row + (j + ROWS_AHEAD * view[ROW_STRIDE]))
                store(target + j, load(row + j, tile.width - j), room - j)
        elif stride == 0:
            for j in range(0, tile.width, LANES):
                store(target + j, load_one(row), room - j)
        elif stride == -1 and tile.width >= LANES:
            for j in range(0, tile.width, LANES):
                first = min(j, tile.width - LANES)
                store(target + first, reverse(load(row + (1 - first - LANES), LANES)), LANES)
        else:
            for j in range(tile.width):
                store_one(target + j, load_one(row + j * stride))


@helper
def write_tile(target: Floats, slot: Floats, view: Ints, tile: Tile) -> None:
    stride = view[COLUMN_STRIDE]
    for i in range(tile.height):
        row, source = target + tile.rows[i] * view[ROW_STRIDE], slot + i * tile.pitch
        if stride == 1:
            for j in range(0, tile.width, LANES):
                store(row + j, load(source + j, LANES), tile.width - j)
        else:
            for j in range(tile.width):
                store_one(row + j * stride, source[j])


@helper
def make_tile(slot: Floats, corner: int, view: Ints, tile: Tile) -> None:
    """The values of a virtual view."""
    stride, is_noise = view[COLUMN_STRIDE], view[SOURCE] == Source.NOISE.value
    key = key_of(words_at(view[ADDRESS]), view[STREAM]) if is_noise else 0
    for i in range(tile.height):
        first = view[ORIGIN] + corner + tile.rows[i] * view[ROW_STRIDE]
        for j in range(0, tile.width, LANES):
            index = first + j * stride
            values = uniform(key, index, stride) if is_noise else ramp(index, stride)
            store(slot + (i * tile.pitch + j), values, tile.width - j)


@helper
def drop_tile(out: Floats, sources: Sources, noise: Ints, tile: Tile) -> None:
    """DROP draws its noise as it goes, so that the hashing hides the wait for x."""
    (x, _, rates, gains), stride = sources, noise[COLUMN_STRIDE]
    key, rate, gain = (
        key_of(words_at(noise[ADDRESS]), noise[STREAM]),
        load_one(rates),
        load_one(gains),
    )
    origin = noise[ORIGIN] + corner_of(noise, tile)
    for i in range(tile.height):
        first = origin + tile.rows[i] * noise[ROW_STRIDE]
        for j in range(0, tile.width, LANES):
            at, lanes = i * tile.pitch + j, tile.width - j
            prefetch(x + (at + PREFETCH_FLOATS))
            is_dropped = uniform(key, first + j * stride, stride) < rate
            store(out + at, where(is_dropped, 0, load(x + at, lanes) * gain), lanes)


@helper
def is_like_slot(view: Ints, tile: Tile) -> bool:
    is_like = view[SOURCE] == Source.FLOAT32.value and view[COLUMN_STRIDE] == 1
    is_gapless = tile.height == 1 or tile.spacing * view[ROW_STRIDE] == tile.pitch
    is_whole = tile.width == tile.pitch and tile.height * tile.pitch % LANES == 0
    return is_like and is_gapless and is_whole


@helper
def start_of(view: Ints, tile: Tile) -> Floats:
    return floats_at(view[ADDRESS]) + (corner_of(view, tile) + tile.rows[0] * view[ROW_STRIDE])


@helper
def fetch(slot: Floats, view: Ints, tile: Tile) -> Floats:
    """Where the view's tile can be read: in the view itself, or else in the slot."""
    if is_like_slot(view, tile):
        return start_of(view, tile)
    corner = corner_of(view, tile)
    if view[SOURCE] == Source.FLOAT32.value:
        read_tile(slot, floats_at(view[ADDRESS]) + corner, view, tile)
    elif view[SOURCE] == Source.FLOAT16.value:
        read_tile(slot, halves_at(view[ADDRESS]) + corner, view, tile)
    else:
        make_tile(slot, corner, view, tile)
    return slot


@helper
def evaluate(
    routine: Routine,
    views: Ints,
    tile: Tile,
    product: Floats,
    workspace: Floats,
    slot_floats: int,
    is_first: bool,
) -> None:
    """The routine's setup runs only for a task's first tile. `slot_bytes` sizes the workspace."""
    places, slots = as_words(workspace), workspace + 16 * pieces(routine.slots, 8)
    instructions, count = routine.instructions, tile.height * tile.pitch
    for number in range(0 if is_first else routine.setup, routine.length):
        words = instructions + number * WORDS
        operation, result = words[OPERATION], slots + words[TARGET] * slot_floats
        if words[OUTPUT] >= 0 and is_like_slot(views + words[OUTPUT] * FIELDS, tile):
            result = start_of(views + words[OUTPUT] * FIELDS, tile)
        if operation > Operation.PRODUCT.value:
            a, b = floats_at(places[words[A]]), floats_at(places[words[B]])
            c, d = floats_at(places[words[C]]), floats_at(places[words[D]])
            if operation == Operation.DROP.value:
                drop_tile(result, (a, b, c, d), views + words[LEAF] * FIELDS, tile)
            else:
                execute(operation, result, (a, b, c, d), count)
        elif operation == Operation.LOAD.value:
            result = fetch(result, views + words[LEAF] * FIELDS, tile)
        elif operation == Operation.PRODUCT.value:
            result = product
        elif operation == Operation.CONSTANT.value:
            for i in range(0, slot_floats, LANES):
                store(result + i, float_in(words[LEAF]), LANES)
        else:
            view, values = views + words[LEAF] * FIELDS, floats_at(places[words[A]])
            if is_like_slot(view, tile) and address_of(values) == address_of(start_of(view, tile)):
                continue  # they were written there directly
            if view[SOURCE] == Source.FLOAT32.value:
                write_tile(floats_at(view[ADDRESS]) + corner_of(view, tile), values, view, tile)
            else:
                write_tile(halves_at(view[ADDRESS]) + corner_of(view, tile), values, view, tile)
            continue
        places[words[TARGET]] = address_of(result)


@kernel
def map_tiles(
    task: int, workspace: Floats, routine: Routine, operands: Ints, tiling: Tiling
) -> None:
    """Every view is [planes, rows, columns], with strides of its own."""
    rows, slots = list_multiples(workspace, tiling.height, 1), workspace + 2 * MAX_TILE_ROWS
    down, across = pieces(tiling.rows, tiling.height), pieces(tiling.columns, tiling.width)
    start, end = share(task, tiling.task_tiles, tiling.tiles)
    for number in range(start, end):
        strip, column_block = divmod(number, across)
        plane, row_block = divmod(strip, down)
        top, bottom = share(row_block, tiling.height, tiling.rows)
        left, right = share(column_block, tiling.width, tiling.columns)
        tile = Tile(plane, top, rows, 1, bottom - top, left, right - left, right - left)
        evaluate(routine, operands, tile, slots, slots, tiling.slot_floats, number == start)
