"""Rounds a weight to small integers and their scales: weight = integer * scale.

    qint8   -127 to 127. An output has one float32 scale: its largest magnitude / 127
    q4_0    -8 to 7, rounded as ggml does. A block of 32 inputs has one float16 scale: its value
            of the largest magnitude / -8

Arrays have the shapes that files use. `axis` is that of the inputs: 0 in a matrix [inputs,
outputs], and 1 in filters [filters, channels, height, width] or a table [entries, width]. The
other of the first two axes is that of the outputs.

Quantizing a dequantized weight gives the same integers and scales again.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nntcli.ops.dividing import ceil_div, round_up
from nntcli.ops.dtypes import Q4_0, QINT8, DType
from nntcli.weights.values import BLOCK_VALUES, Array, Block, Values, blocks_of

Integers = NDArray[np.int8]
BLOCK = Q4_0.block_values


class Quantized(NamedTuple):
    integers: Integers
    scales: Array  # of the shape that `scales_shape` gives


def scales_shape(shape: tuple[int, ...], dtype: DType, axis: int) -> tuple[int, ...]:
    whole = tuple(slice(0, size) for size in shape)
    return tuple(part.stop for part in scales_block(whole, dtype, axis))


def qint8_scales(values: Values, axis: int, block_values: int = BLOCK_VALUES) -> Array:
    """Reads the whole weight, since each output's scale depends on all of its inputs."""
    largest = np.zeros(values.shape[1 - axis], np.float32)
    others = tuple(n for n in range(len(values.shape)) if n != 1 - axis)
    for block in blocks_of(values.shape, block_values):
        own = largest[(*block, slice(None))[1 - axis]]
        np.maximum(own, np.abs(values.read(block)).max(others), out=own)
    scales = _finite(largest / np.float32(127))
    # A denormal scale is too coarse to divide by, and slow to multiply by.
    scales[scales < np.finfo(np.float32).tiny] = 0
    return scales.reshape(scales_shape(values.shape, QINT8, axis))


def quantize_qint8(numbers: Array, scales: Array) -> Quantized:
    """`numbers` are any slice of a weight, and `scales` those of that slice's outputs."""
    ratios = numbers / np.where(scales == 0, np.float32(1), scales)
    return Quantized(np.rint(ratios, out=ratios).astype(np.int8), scales)


def quantize_q4_0(numbers: Array, axis: int) -> Quantized:
    """`numbers` are a slice of a weight that starts where a block does."""
    whole = padded(numbers.astype(np.float32, copy=False), axis, BLOCK)
    blocks = whole.reshape(*whole.shape[:axis], -1, BLOCK, *whole.shape[axis + 1 :])
    place = np.abs(blocks).argmax(axis + 1, keepdims=True)
    exact_scales = np.take_along_axis(blocks, place, axis + 1) / np.float32(-8)
    with np.errstate(over="ignore"):
        scales = _finite(exact_scales.astype(np.float16))
    is_zero = scales == 0
    scales[is_zero] = 0  # and not -0
    shifted = blocks * (1 / np.where(is_zero, np.float32(np.inf), exact_scales))
    shifted += 8.5  # so that truncating rounds to nearest
    integers = shifted.astype(np.int8).reshape(whole.shape) - 8
    integers -= integers == 8
    return Quantized(integers[tuple(map(slice, numbers.shape))], scales.squeeze(axis + 1))


def dequantize(quantized: Quantized, dtype: DType, axis: int, start: int = 0) -> Array:
    """`start` is where along `axis` a slice starts in its weight."""
    integers, scales = quantized
    scales = scales.astype(np.float32, copy=False)
    if dtype is Q4_0:
        scales = scales.take((start % BLOCK + np.arange(integers.shape[axis])) // BLOCK, axis)
    return integers * scales


def scales_block(block: Block, dtype: DType, axis: int) -> Block:
    """The block of a weight's scales that a block of the weight needs."""
    if dtype is QINT8:
        return tuple(part if n == 1 - axis else slice(0, 1) for n, part in enumerate(block))
    return tuple(
        slice(part.start // BLOCK, ceil_div(part.stop, BLOCK)) if n == axis else part
        for n, part in enumerate(block)
    )


def to_nibbles(integers: Integers) -> NDArray[np.uint8]:
    """In row-major order, two in a byte with the first in its lower half, as ONNX keeps int4."""
    values = padded(integers.ravel(), 0, 2)
    return join_nibbles(values[::2], values[1::2])


def from_nibbles(content: bytes) -> Integers:
    return split_nibbles(np.frombuffer(content, np.int8)).ravel()


def join_nibbles(lower: Integers, upper: Integers) -> NDArray[np.uint8]:
    """Bytes whose halves are those 4-bit integers."""
    pairs: NDArray[Any] = lower.view(np.uint8) & 15 | upper.view(np.uint8) * 16
    return pairs


def split_nibbles(pairs: Integers) -> Integers:
    """The lower and the upper half of each byte, along a new axis 1."""
    return np.stack([pairs << 4 >> 4, pairs >> 4], axis=1)  # shifting right extends the sign


def padded(array: NDArray[Any], axis: int, multiple: int) -> NDArray[Any]:
    """With zeros at the end of an axis, up to a multiple of that length."""
    shape = list(array.shape)
    if shape[axis] % multiple == 0:
        return array
    shape[axis] = round_up(shape[axis], multiple)
    longer = np.zeros(shape, array.dtype)
    longer[tuple(map(slice, array.shape))] = array
    return longer


def _finite(scales: Array) -> Array:
    """Whoever reads a weight refuses it first, by its name. See `unfit_values`."""
    if not np.isfinite(scales).all():
        raise ValueError("the weight holds NaN, or a value that is too large to quantize")
    return scales
