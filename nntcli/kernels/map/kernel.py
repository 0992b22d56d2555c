"""The formula interpreter: it runs a `Routine` on one tile of its operands.

Each instruction goes over the whole tile, so the time of choosing it hardly counts. Intermediate
values are kept in slots, which are buffers of one tile each that fit in the level 1 cache. An
operand that is already laid out like a slot is used in place.
"""

from typing import NamedTuple

from nntcli.kernels.access import (
    PREFETCH_FLOATS,
    address_of,
    as_words,
    bfloat16_at,
    float_in,
    floats_at,
    load,
    load_one,
    pointer_to,
    prefetch,
    store,
    store_one,
    words_at,
)
from nntcli.kernels.language import Floats, Ints, helper, kernel
from nntcli.kernels.map.operations import apply_operation
from nntcli.kernels.map.routine import TYPE_CODES, Field, Routine, Word
from nntcli.kernels.map.schedule import MAX_TILE_ROWS, Tiling
from nntcli.kernels.movement.kernel import copy_span
from nntcli.kernels.random import key_of, ramp, uniform
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import list_multiples, offset_of, pieces, share
from nntcli.kernels.vector import reverse, where
from nntcli.ops import dtypes
from nntcli.ops.formula import Operation

# Numba needs these as plain integers.
OPERATION, LEAF, TARGET, A, B, C, D, OUTPUT = map(int, Word)
TYPE, ADDRESS, ORIGIN, STREAM, PLANES, ROW_STRIDE, COLUMN_STRIDE = map(int, Field)
WORDS, FIELDS = len(Word), len(Field)
FLOAT32, FLOAT16, BFLOAT16, INT32, POSITION, NOISE = TYPE_CODES.values()

float16_at = pointer_to(dtypes.FLOAT16)
int32_at = pointer_to(dtypes.INT32)

PREFETCH_ROWS = 8
"""How far ahead to prefetch rows. The CPU does not do so itself if there are gaps between them."""


class Tile(NamedTuple):
    """A block of one plane of the operands. Its row i is row `top + rows[i]` of that plane."""

    plane: int
    top: int
    rows: Ints
    spacing: int  # the difference between neighbours in `rows`, or 0 if that varies
    height: int
    left: int
    width: int
    pitch: int  # floats from one row of a slot to the next


@helper
def listed_tile(plane: int, rows: Ints, height: int, left: int, width: int, pitch: int) -> Tile:
    """A tile of any rows, which are listed in rows[height]."""
    spacing = rows[1] - rows[0] if height > 1 else 0
    for i in range(2, height):
        spacing = spacing if rows[i] - rows[i - 1] == spacing else 0
    return Tile(plane, 0, rows, spacing, height, left, width, pitch)


@helper
def corner_of(operand: Ints, tile: Tile) -> int:
    """The offset, in the operand, of row `top` and column `left` of the tile's plane."""
    plane = offset_of(words_at(operand[PLANES]), tile.plane)
    return plane + tile.top * operand[ROW_STRIDE] + tile.left * operand[COLUMN_STRIDE]


@helper
def is_dense(operand: Ints, tile: Tile) -> bool:
    """Whether the tile's values are consecutive, both in the operand and in a slot."""
    is_gapless = tile.height == 1 or tile.spacing * operand[ROW_STRIDE] == tile.pitch
    return operand[COLUMN_STRIDE] == 1 and is_gapless and tile.width == tile.pitch


@helper
def read_tile(slot: Floats, source: Floats, operand: Ints, tile: Tile) -> None:
    if is_dense(operand, tile):
        copy_span(slot, source + tile.rows[0] * operand[ROW_STRIDE], tile.height * tile.pitch)
        return
    stride = operand[COLUMN_STRIDE]
    for i in range(tile.height):
        row, target = source + tile.rows[i] * operand[ROW_STRIDE], slot + i * tile.pitch
        # A store may run on into the slot's next row, but not past its last.
        room = (tile.height - i) * tile.pitch
        if stride == 1:
            for j in range(0, tile.width, LANES):
                prefetch(row + (j + PREFETCH_ROWS * operand[ROW_STRIDE]))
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
def write_tile(target: Floats, slot: Floats, operand: Ints, tile: Tile) -> None:
    if is_dense(operand, tile):
        copy_span(target + tile.rows[0] * operand[ROW_STRIDE], slot, tile.height * tile.pitch)
        return
    stride = operand[COLUMN_STRIDE]
    for i in range(tile.height):
        row, source = target + tile.rows[i] * operand[ROW_STRIDE], slot + i * tile.pitch
        if stride == 1:
            room = (tile.height - i) * tile.pitch  # the slot may be the end of an operand
            for j in range(0, tile.width, LANES):
                store(row + j, load(source + j, room - j), tile.width - j)
        else:
            for j in range(tile.width):
                store_one(row + j * stride, source[j])


@helper
def generate_tile(slot: Floats, corner: int, operand: Ints, tile: Tile) -> None:
    """Computes the values of a virtual operand: positions or noise."""
    stride, is_noise = operand[COLUMN_STRIDE], operand[TYPE] == NOISE
    key = key_of(words_at(operand[ADDRESS]), operand[STREAM]) if is_noise else 0
    for i in range(tile.height):
        first = operand[ORIGIN] + corner + tile.rows[i] * operand[ROW_STRIDE]
        for j in range(0, tile.width, LANES):
            index = first + j * stride
            values = uniform(key, index, stride) if is_noise else ramp(index, stride)
            store(slot + (i * tile.pitch + j), values, tile.width - j)


@helper
def drop_tile(
    out: Floats, x: Floats, rates: Floats, gains: Floats, noise: Ints, tile: Tile
) -> None:
    """Dropout. It generates its noise in the same loop, which hides the time of loading x."""
    stride, key = noise[COLUMN_STRIDE], key_of(words_at(noise[ADDRESS]), noise[STREAM])
    rate, gain = load_one(rates), load_one(gains)
    origin = noise[ORIGIN] + corner_of(noise, tile)
    for i in range(tile.height):
        first = origin + tile.rows[i] * noise[ROW_STRIDE]
        for j in range(0, tile.width, LANES):
            at, lanes = i * tile.pitch + j, tile.width - j
            prefetch(x + (at + PREFETCH_FLOATS))
            is_dropped = uniform(key, first + j * stride, stride) < rate
            store(out + at, where(is_dropped, 0, load(x + at, lanes) * gain), lanes)


@helper
def is_like_slot(operand: Ints, tile: Tile) -> bool:
    """Whether the operand's tile is whole vectors of consecutive float32 values."""
    is_whole = tile.height * tile.pitch % LANES == 0
    return operand[TYPE] == FLOAT32 and is_dense(operand, tile) and is_whole


@helper
def start_of(operand: Ints, tile: Tile) -> Floats:
    """The first value of a float32 operand's tile."""
    first_row = tile.rows[0] * operand[ROW_STRIDE]
    return floats_at(operand[ADDRESS]) + (corner_of(operand, tile) + first_row)


@helper
def load_operand(slot: Floats, operand: Ints, tile: Tile) -> Floats:
    """Returns where the tile can be read: in the operand itself, or else copied to the slot."""
    if is_like_slot(operand, tile):
        return start_of(operand, tile)
    address, corner = operand[ADDRESS], corner_of(operand, tile)
    if operand[TYPE] == FLOAT32:
        read_tile(slot, floats_at(address) + corner, operand, tile)
    elif operand[TYPE] == FLOAT16:
        read_tile(slot, float16_at(address) + corner, operand, tile)
    elif operand[TYPE] == BFLOAT16:
        read_tile(slot, bfloat16_at(address) + corner, operand, tile)
    elif operand[TYPE] == INT32:
        read_tile(slot, int32_at(address) + corner, operand, tile)
    else:
        generate_tile(slot, corner, operand, tile)
    return slot


@helper
def store_operand(operand: Ints, values: Floats, tile: Tile) -> None:
    if is_like_slot(operand, tile) and address_of(values) == address_of(start_of(operand, tile)):
        return  # the instruction that computed them wrote them there
    address, corner = operand[ADDRESS], corner_of(operand, tile)
    if operand[TYPE] == FLOAT32:
        write_tile(floats_at(address) + corner, values, operand, tile)
    elif operand[TYPE] == FLOAT16:
        write_tile(float16_at(address) + corner, values, operand, tile)
    elif operand[TYPE] == BFLOAT16:
        write_tile(bfloat16_at(address) + corner, values, operand, tile)
    elif operand[TYPE] == INT32:
        write_tile(int32_at(address) + corner, values, operand, tile)


@helper
def evaluate(
    routine: Routine,
    operands: Ints,
    tile: Tile,
    product: Floats,
    workspace: Floats,
    slot_floats: int,
    is_first: bool,
) -> None:
    """Runs the routine on a tile. Its setup instructions run only for a task's first tile.

    product[tile.height, tile.pitch] is the value of PRODUCT. `slot_bytes` sizes the workspace.
    """
    # addresses[n] is where slot n's values are now, which may be in an operand.
    addresses, slots = as_words(workspace), workspace + 16 * pieces(routine.slots, 8)
    instructions, count = routine.instructions, tile.height * tile.pitch
    for number in range(0 if is_first else routine.setup, routine.length):
        words = instructions + number * WORDS
        operation, result = words[OPERATION], slots + words[TARGET] * slot_floats
        if words[OUTPUT] >= 0 and is_like_slot(operands + words[OUTPUT] * FIELDS, tile):
            result = start_of(operands + words[OUTPUT] * FIELDS, tile)
        if operation == Operation.LOAD.value:
            result = load_operand(result, operands + words[LEAF] * FIELDS, tile)
        elif operation == Operation.PRODUCT.value:
            result = product
        elif operation == Operation.CONSTANT.value:
            for i in range(0, slot_floats, LANES):
                store(result + i, float_in(words[LEAF]), LANES)
        elif operation == Operation.STORE.value:
            store_operand(operands + words[LEAF] * FIELDS, floats_at(addresses[words[A]]), tile)
            continue
        else:
            a, b = floats_at(addresses[words[A]]), floats_at(addresses[words[B]])
            c, d = floats_at(addresses[words[C]]), floats_at(addresses[words[D]])
            if operation == Operation.DROP.value:
                drop_tile(result, a, c, d, operands + words[LEAF] * FIELDS, tile)
            else:
                apply_operation(operation, result, a, b, c, d, count)
        addresses[words[TARGET]] = address_of(result)


@kernel
def map_tiles(
    task: int, workspace: Floats, routine: Routine, operands: Ints, tiling: Tiling
) -> None:
    """Every operand is [planes, rows, columns], with strides of its own."""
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
