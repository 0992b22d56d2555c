"""The innermost loops: up to three neighbouring taps applied to eight neighbouring output pixels.

A vector holds one value for each of several filters. The loops are unrolled as LLVM IR, so that the
sums stay in registers. Input pixel i is loaded once, and serves output i through the first tap,
output i - 1 through the second and output i - 2 through the third: 24 multiplications for 10 loads.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from numba import types
from numba.core import cgutils

from nntcli.kernels.access import emit_load, emit_masked_load, emit_prefetch, emit_store
from nntcli.kernels.depthwise.schedule import MAX_RUN_TAPS, TILE_PIXELS
from nntcli.kernels.lanes import multiply_add, permute
from nntcli.kernels.language import I64, NUMBA_TYPES, VECTOR, Builder, Floats, Vector, instruction
from nntcli.kernels.target import LANES

INNER_PIXELS = range(1, TILE_PIXELS - 1)
"""The pixels of a tile that usually exist even at the image's edge. One test covers them all."""


class PixelTile(Protocol):
    """One vector for each of TILE_PIXELS output pixels."""


NUMBA_TYPES[PixelTile] = types.UniTuple(NUMBA_TYPES[Vector], TILE_PIXELS)


class Vectors(NamedTuple):
    """Evenly spaced vectors in memory: number i is at `start + i * stride`.

    It exists only if bit i of `mask` is set. The others lie in the padding, or beyond the end.
    """

    start: Floats
    stride: int
    mask: int


class Shuffle(NamedTuple):
    """How each filter of a vector gets its own group's input channel.

    The first `channels` values are loaded, and lane i takes number `sources[i]` of them.
    """

    is_needed: bool  # if not, a whole vector of channels is used as it lies
    channels: int
    sources: Vector


def _address(build: Builder, start: Any, stride: Any, index: int) -> Any:
    return build.gep(start, [build.mul(I64(index), stride)])


def _each_existing(build: Builder, vectors: Vectors, count: int) -> Iterator[tuple[int, Any]]:
    """Yields the index and address of the first `count` vectors.

    The code that the caller emits for each runs only if that vector exists.
    """

    def all_exist(indices: range) -> Any:
        bits = I64(sum(1 << index for index in indices))
        return build.icmp_unsigned("==", build.and_(vectors.mask, bits), bits)

    def one_by_one(indices: range) -> Iterator[tuple[int, Any]]:
        for index in indices:
            with build.if_then(all_exist(range(index, index + 1)), likely=True):
                yield index, _address(build, vectors.start, vectors.stride, index)

    yield from one_by_one(range(INNER_PIXELS.start))
    with build.if_else(all_exist(INNER_PIXELS), likely=True) as (complete, incomplete):
        with complete:
            for index in INNER_PIXELS:
                yield index, _address(build, vectors.start, vectors.stride, index)
        with incomplete:
            yield from one_by_one(INNER_PIXELS)
    yield from one_by_one(range(INNER_PIXELS.stop, count))


def _each_tap_count(build: Builder, taps: Vectors) -> Iterator[int]:
    """Yields 1, 2 and 3. The code that the caller emits for each runs only for that many taps."""
    for count in range(1, MAX_RUN_TAPS + 1):
        with build.if_then(build.icmp_signed("==", taps.mask, I64(2**count - 1))):
            yield count


def _load_input(build: Builder, address: Any, shuffle: Shuffle) -> Any:
    result = cgutils.alloca_once(build, VECTOR)
    with build.if_else(shuffle.is_needed) as (shuffled, plain):
        with shuffled:
            channels = emit_masked_load(build, address, shuffle.channels)
            build.store(permute(build, channels, shuffle.sources), result)
        with plain:
            build.store(emit_load(build, address, I64(LANES)), result)
    return build.load(result)


def _each_product(
    build: Builder, x: Vectors, tap_count: int, shuffle: Shuffle
) -> Iterator[tuple[int, int, Any]]:
    """Yields each output pixel and tap, with the input x[pixel + tap] that lies under them."""
    for index, address in _each_existing(build, x, TILE_PIXELS + tap_count - 1):
        value = _load_input(build, address, shuffle)
        for tap in range(tap_count):
            if 0 <= index - tap < TILE_PIXELS:
                yield index - tap, tap, value


def _variables(build: Builder, values: list[Any]) -> list[Any]:
    return [cgutils.alloca_once_value(build, value) for value in values]


def _as_tile(build: Builder, variables: list[Any]) -> Any:
    return cgutils.pack_array(build, [build.load(variable) for variable in variables])


@instruction
def prefetch_tile(build: Builder, start: Floats, stride: int) -> None:
    for pixel in range(TILE_PIXELS):
        emit_prefetch(build, _address(build, start, stride, pixel), will_write=False)


@instruction
def load_tile(build: Builder, source: Vectors, lanes: int) -> PixelTile:
    """Pixels that do not exist are zero."""
    tile = _variables(build, [VECTOR(None)] * TILE_PIXELS)
    for pixel, address in _each_existing(build, source, TILE_PIXELS):
        build.store(emit_masked_load(build, address, lanes), tile[pixel])
    return _as_tile(build, tile)


@instruction
def fill_tile(build: Builder, value: Vector) -> PixelTile:
    return cgutils.pack_array(build, [value] * TILE_PIXELS)


@instruction
def scale_tile(build: Builder, tile: PixelTile, scale: Vector, bias: Vector) -> PixelTile:
    """Returns tile[pixel] * scale + bias."""
    results = _variables(build, [bias] * TILE_PIXELS)
    for result, sums in zip(results, cgutils.unpack_tuple(build, tile), strict=True):
        multiply_add(build, result, sums, scale)
    return _as_tile(build, results)


@instruction
def store_tile(build: Builder, target: Vectors, tile: PixelTile, lanes: int) -> None:
    for pixel, address in _each_existing(build, target, TILE_PIXELS):
        emit_store(build, address, build.extract_value(tile, pixel), lanes)


@instruction
def apply_taps(
    build: Builder, sums: PixelTile, x: Vectors, taps: Vectors, shuffle: Shuffle, lanes: int
) -> PixelTile:
    """Returns sums[pixel] + the sum over the taps of x[pixel + tap] * taps[tap]."""
    totals = _variables(build, cgutils.unpack_tuple(build, sums))
    for count in _each_tap_count(build, taps):
        weights = [
            emit_masked_load(build, _address(build, taps.start, taps.stride, tap), lanes)
            for tap in range(count)
        ]
        for pixel, tap, value in _each_product(build, x, count, shuffle):
            multiply_add(build, totals[pixel], value, weights[tap])
    return _as_tile(build, totals)


@instruction
def add_tap_gradients(
    build: Builder, taps: Vectors, x: Vectors, dy: PixelTile, shuffle: Shuffle, lanes: int
) -> None:
    """taps[tap] += the sum over the tile's pixels of x[pixel + tap] * dy[pixel]."""
    for count in _each_tap_count(build, taps):
        totals = _variables(build, [VECTOR(None)] * count)
        for pixel, tap, value in _each_product(build, x, count, shuffle):
            multiply_add(build, totals[tap], value, build.extract_value(dy, pixel))
        for tap, total in enumerate(totals):
            address = _address(build, taps.start, taps.stride, tap)
            updated = build.fadd(emit_masked_load(build, address, lanes), build.load(total))
            emit_store(build, address, updated, lanes)
