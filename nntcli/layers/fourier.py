"""The power spectrum of real frames, as two small matrix products.

This is one step of Cooley and Tukey's method. A frame of N = P * Q samples is a matrix x[p, q].
With e(t) = exp(2 pi i t), its bin k = j + P * m is X[j, m]:

    Y[j, q] = sum over p of e(j * p / P) * x[p, q]
    X[j, m] = sum over q of e(k * q / N) * Y[j, q]

That takes about N * (P + 2 * Q) multiplications, where a single product would take N * N. Bins k
and N - k of a real frame have the same power, so j need only go up to P / 2.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple, Self

from nntcli.layers.context import RunLayerContext
from nntcli.ops.formula import Formula, cos, floor, if_greater, minimum, value
from nntcli.ops.map import assign, positions
from nntcli.ops.matmul import matmul
from nntcli.ops.op import Op
from nntcli.ops.tensor import View


class FourierTransform(NamedTuple):
    rows: int  # P
    columns: int  # Q

    @classmethod
    def of_length(cls, length: int) -> Self:
        divisors = (each for each in range(1, length + 1) if length % each == 0)
        columns = min(divisors, key=lambda each: length // each + 2 * each)
        return cls(length // columns, columns)

    @property
    def length(self) -> int:
        return self.rows * self.columns

    @property
    def bins_shape(self) -> tuple[int, int]:
        """The sizes of j and m."""
        return self.rows // 2 + 1, self.columns

    def bins(self, shape: tuple[int, ...]) -> tuple[Formula, Formula]:
        """For a shape that starts with j and m: each bin's number up to N / 2, and its share.

        Where j is 0 or P / 2, bins k and N - k are both present, so each counts half.
        """
        j = positions(shape, 0)
        k = j + positions(shape, 1) * self.rows
        return minimum(k, self.length - k), if_greater(j * (self.rows - 2 * j), 0, 1, 0.5)

    def power(self, run: RunLayerContext, out: View, frames: View) -> Iterator[Op]:
        """out[frames, j, m] = |X|². The letters c and d choose a real or an imaginary part."""
        count, half, columns = out.shape
        first = run.tensor("first_waves", (half, 2, self.rows))
        j, c, p = (positions(first.shape, axis) for axis in range(3))
        yield assign(first, _wave(j * p, self.rows, c))
        partial = run.tensor("partial", (count, half, 2, columns))
        yield matmul("fjcq <- jcp, fpq", partial, first, frames.reshape(count, self.rows, columns))

        second = run.tensor("second_waves", (half, 2, columns, 2, columns))
        j, c, q, d, m = (positions(second.shape, axis) for axis in range(5))
        yield assign(second, _wave((j + m * self.rows) * q, self.length, d - c))
        spectrum = run.tensor("spectrum", (count, half, 2, columns))
        yield matmul("fjdm <- fjcq, jcqdm", spectrum, partial, second)
        real, imaginary = map(value, spectrum.parts(2, 2))
        yield assign(out.reshape(count, half, 1, columns), real**2 + imaginary**2)


def _wave(steps: Formula, period: int, quarters: Formula) -> Formula:
    """The cosine of that many steps, delayed by quarters of a turn. One quarter gives the sine."""
    within_turn = steps - floor(steps / period) * period  # exact, unlike a large angle
    return cos(within_turn * (2 * math.pi / period) - quarters * (math.pi / 2))
